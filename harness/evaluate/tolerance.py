"""How far a result may lie from its reference. docs/verification.md gives the reasons."""

from dataclasses import dataclass

import numpy as np

from harness.errors import InputError

_DEFAULTS = {"fp32": (2e-3, 2e-3), "fp16": (6e-2, 1e-2)}
# Values are of another kind than the largest if they peak this many times lower.
_SEPARATION = 4
_LEAST_UNIT = 1e-2
# The peak of fewer may be small by chance: a logit near zero has the rounding error of the others.
_ENOUGH_FOR_A_BAND = 8
MOST_STEPS = 4


@dataclass(frozen=True)
class Tolerance:
    """With `atol` or `rtol` given, this is numpy's plain `atol + rtol * |reference|`."""

    precision: str
    atol: float | None = None
    rtol: float | None = None

    def __post_init__(self) -> None:
        if not all(given is None or 0 <= given < np.inf for given in (self.atol, self.rtol)):
            raise InputError("--atol and --rtol must be finite, and not negative.")

    @property
    def is_default(self) -> bool:
        return self.atol is None and self.rtol is None

    def allowed(self, reference: np.ndarray, step: np.ndarray | None = None) -> np.ndarray:
        """The largest error for each element. Integers and booleans must be exact, unless they
        are quantised values."""
        if step is not None:
            return np.maximum(self.allowed(reference), MOST_STEPS * step)
        is_half = self.precision == "fp16" or reference.dtype == np.float16
        atol, rtol = _DEFAULTS["fp16" if is_half else "fp32"]
        if reference.dtype.kind != "f":
            atol = rtol = 0
        size = _magnitudes(reference)
        if not self.is_default:
            atol = atol if self.atol is None else self.atol
            return atol + (rtol if self.rtol is None else self.rtol) * size
        unit = min(size.max(initial=0), 1) or 1
        if is_half:
            return np.broadcast_to(atol * unit + rtol * _band_peaks(size, 1), size.shape)
        band = _band_peaks(size, _ENOUGH_FOR_A_BAND)
        return atol * np.clip(band, _LEAST_UNIT * unit, unit) + rtol * size


def step_of(reference: np.ndarray, step: float | None) -> np.ndarray:
    """Floats with no fixed step get the one that int8 would give values of their kind."""
    if step is None and reference.dtype.kind == "f":
        return _band_peaks(_magnitudes(reference), _ENOUGH_FOR_A_BAND) / 127
    return np.asarray(step or 0)


def _magnitudes(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.abs(values.astype(float)), nan=0, posinf=0)


def _band_peaks(size: np.ndarray, fewest: int) -> np.ndarray:
    """The peak of each element's own kind: that of the scores, say, and not that of the boxes."""
    best = whole = np.asarray(size.max(initial=0))
    tightest = whole / _SEPARATION
    for axis in range(size.ndim if whole else 0):
        peaks = size.max(tuple(n for n in range(size.ndim) if n != axis), keepdims=True)
        typical = np.exp(np.log(peaks[peaks > 0]).mean())
        if typical < tightest and size.size >= fewest * peaks.size:
            best, tightest = np.where(peaks < whole / _SEPARATION, peaks, whole), typical
    return best
