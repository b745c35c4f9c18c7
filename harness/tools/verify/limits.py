"""How far an output may lie from its reference, given how far the reference itself moves.

This needs numpy alone, so that a bundle can use it. docs/verification.md gives the reasons.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np

from harness.support.options import Feeds
from harness.tools.verify.bands import Bands
from harness.tools.verify.tolerance import Tolerance

# The floor covers approximate functions, such as ONNX Runtime's sigmoid, which rounding does not.
_FLOOR, _QUANTISED_FLOOR, _ABSOLUTE_FLOOR, _FLOOR_STEPS = 2e-4, 2e-2, 1e-6, 2
# Errors that stay within this share of the floor pass, whatever the noise is.
SHARE_OF_FLOOR = 0.25
# A limit is _MARGIN times the worst run, or _DEVIATIONS times the runs' standard deviation.
# The second is large because a few runs estimate it, for millions of elements.
_MARGIN, _DEVIATIONS = 3, 16
# The same for each kind of mean. A magnitude varies 0.6 times as much as its signed error.
_MARGIN_OF_A_MEAN, _DEVIATIONS_OF_A_MEAN = 2, np.array([[14], [14], [22]])
# In standard deviations. A smooth approximation, such as a GPU's tanh, errs on one side.
_LEAST_BIAS = 0.5
KINDS_OF_MEAN = ("bias", "error of scale", "mean error")
# With noise of this share of the values, a fault of several times as much passes.
MUCH_NOISE = 0.1


@dataclass(frozen=True)
class Limit:
    """`largest` bounds each element's error, and has the output's shape.

    `means` bounds the `mean_errors` of errors divided by `unit`. `noise` is the reference's own
    movement as a share of its values. A plain tolerance has only `largest`.
    """

    largest: np.ndarray
    unit: np.ndarray | None = None
    means: np.ndarray | None = None
    noise: np.ndarray | None = None


Limits = Mapping[str, Limit]


def limit_of(
    reference: np.ndarray,
    tolerance: Tolerance,
    steps: Mapping[str, float | None],
    name: str,
    deviations: Sequence[np.ndarray] = (),
) -> Limit:
    """`deviations` say how far the output moved in each run with rounding noise."""
    if reference.size == 0:
        return Limit(np.zeros(reference.shape))
    if not tolerance.is_default:
        atol, rtol = tolerance.plain(reference.dtype)
        size = np.nan_to_num(np.abs(reference.astype(float)), nan=0, posinf=0)
        return Limit(np.asarray(atol + rtol * size))
    bands = Bands(reference)
    floor = _floor(bands, reference.dtype, name in steps, steps.get(name))
    squares, worst = np.zeros(reference.shape), np.zeros(reference.shape)
    for deviation in deviations:
        squares += np.square(deviation, dtype=float) / len(deviations)
        np.maximum(worst, np.abs(deviation), out=worst)
    largest, unit, noise, least = floor, floor, 0.0, SHARE_OF_FLOOR * floor
    if reference.dtype.kind != "f":
        # A label or a mask changes rarely, and anywhere. The means bound how often.
        largest, unit = floor + _MARGIN * worst.max(), np.ones(reference.shape)
    elif deviations:
        own, pooled = np.sqrt(squares), bands.pooled_rms(squares)
        scatter = _DEVIATIONS * np.maximum(own, pooled)
        largest = floor + np.maximum(scatter, _MARGIN * bands.pooled_max(worst))
        unit, least = floor / _DEVIATIONS + pooled, least + _LEAST_BIAS * pooled
        noise = relative_size(bands, np.maximum(own - floor, 0), of_worst=True)
    means = np.tile(np.concatenate(bands.group_means(least / unit)), (len(KINDS_OF_MEAN), 1))
    if deviations:
        means += _mean_limits([mean_errors(bands, deviation / unit) for deviation in deviations])
    return Limit(np.asarray(largest), np.asarray(unit), means, np.asarray(noise))


def mean_errors(bands: Bands, errors: np.ndarray) -> list[np.ndarray]:
    """For each of `Bands.group_means`, an array with a row for each of KINDS_OF_MEAN."""
    kinds = errors, errors * bands.sign, np.abs(errors)
    return list(map(np.array, zip(*map(bands.group_means, kinds), strict=True)))


def _floor(bands: Bands, dtype: np.dtype, is_quantised: bool, step: float | None) -> np.ndarray:
    if step or dtype.kind != "f":
        return np.full(bands.shape, _FLOOR_STEPS * (step or 0.0))
    kind = np.finfo(dtype)
    share = max(_QUANTISED_FLOOR if is_quantised else _FLOOR, 2 * float(kind.eps))
    least = _ABSOLUTE_FLOOR * (min(bands.magnitude.max(), 1) or 1) + float(kind.smallest_subnormal)
    return share * (bands.magnitude + np.minimum(bands.typical, 1)) + least


def _mean_limits(runs: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """`runs` holds each run's `mean_errors`."""
    limits = []
    for are_slices, found in enumerate(map(np.array, zip(*runs, strict=True))):
        if found.size:
            spread = found.std(axis=0)
            spread = np.maximum(spread, np.median(spread, axis=1, keepdims=True))
            own = _MARGIN_OF_A_MEAN * np.abs(found.mean(axis=0)) + _DEVIATIONS_OF_A_MEAN * spread
            # What one slice shows, such as a value that rounds the other way, any slice may show.
            anywhere = _MARGIN_OF_A_MEAN * np.abs(found).max(axis=(0, 2))[:, None]
            limits.append(np.maximum(own, anywhere) if are_slices else own)
    return np.concatenate(limits, axis=1)


def relative_size(bands: Bands, errors: np.ndarray, of_worst: bool = False) -> float:
    """The bands' mean errors as a share of their mean values, up to 1: averaged over the output,
    or the share that its worst 2% reach."""
    (error, counts), (size, _) = bands.band_means(errors), bands.band_means(bands.magnitude)
    if not size.any():
        return 0.0
    shares, counts = np.minimum(error[size > 0] / size[size > 0], 1), counts[size > 0]
    if of_worst:
        return float(np.quantile(shares, 0.98, weights=counts, method="inverted_cdf"))
    return float(np.average(shares, weights=counts))


def limits_to_arrays(limits: Limits) -> Feeds:
    """For `write_arrays`."""
    return {
        f"{field.name}/{name}": array
        for name, limit in limits.items()
        for field in fields(limit)
        if (array := getattr(limit, field.name)) is not None
    }


def limits_from_arrays(arrays: Feeds) -> Limits:
    parts: dict[str, Feeds] = {}
    for key, array in arrays.items():
        field, _, name = key.partition("/")
        parts.setdefault(name, {})[field] = array
    return {name: Limit(**found) for name, found in parts.items()}
