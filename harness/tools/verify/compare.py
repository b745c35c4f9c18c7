"""Comparing one run's outputs with the reference's."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from harness.support.options import Feeds, format_shape
from harness.tools.verify.bands import Bands
from harness.tools.verify.limits import (
    KINDS_OF_MEAN,
    MUCH_NOISE,
    Limit,
    Limits,
    limit_of,
    mean_errors,
    relative_size,
)
from harness.tools.verify.rows import match_rows
from harness.tools.verify.tolerance import Tolerance

ALL_NAN = "the reference is all NaN, so there is nothing to match"
# However noisy the reference is, errors of this share of the values are no match. Zeros have 1.
_LARGEST_RELATIVE_ERROR, _ENOUGH_TO_AVERAGE = 0.5, 8
_HUGE = float(np.finfo(np.float32).max)  # JSON has no infinity.


@dataclass(frozen=True)
class Comparison:
    """`tolerance_used` is the largest error as a share of what is allowed at its place."""

    name: str
    passed: bool
    max_error: float
    mean_error: float
    tolerance_used: float
    note: str = ""


def compare(
    actual: Feeds,
    expected: Feeds,
    tolerance: Tolerance,
    ranked: Mapping[str, set[int | None]] | None = None,
    steps: Mapping[str, float | None] | None = None,
    limits: Limits | None = None,
) -> list[Comparison]:
    """`steps` are those of a quantised model's outputs. `limits` are measured for `expected`;
    without them, an output must lie within the floor that every limit starts from."""
    steps = steps or {}
    if limits is None or not tolerance.is_default:
        limits = {name: limit_of(array, tolerance, steps, name) for name, array in expected.items()}
    allowed = {name: limit.largest for name, limit in limits.items()}

    def one(name: str, array: np.ndarray) -> Comparison:
        result = _compare(name, array, expected[name], limits[name])
        if result.passed and tolerance.is_default and (step := steps.get(name)):
            return replace(result, note=f"within {result.max_error / step:.1f} quantisation steps")
        return result

    results = {name: one(name, actual[name]) for name in expected}
    for (axis, _), names in row_groups(actual, expected, ranked or {}).items():
        if all(results[name].passed for name in names):
            continue
        got, wanted, slack = (
            [arrays[name] for name in names] for arrays in (actual, expected, allowed)
        )
        order, displaced = match_rows(got, wanted, slack, axis)
        note = "rows matched as a set"
        if displaced.any():
            note += f", {displaced.sum()} tied for the last place"
        matched = {}
        for name in names:
            trailing = (..., *[None] * (expected[name].ndim - axis - 1))
            rows = np.take_along_axis(actual[name], order[trailing], axis)
            matched[name] = one(name, np.where(displaced[trailing], expected[name], rows))
        if all(result.passed for result in matched.values()):
            results |= {name: replace(result, note=note) for name, result in matched.items()}
    return list(results.values())


def row_groups(
    actual: Feeds, expected: Feeds, ranked: Mapping[str, set[int | None]]
) -> dict[tuple[int, tuple[int, ...]], list[str]]:
    """Outputs whose rows belong together, such as boxes, scores and labels, move together."""
    groups = defaultdict(list)
    # Beside a plain list of scores there is no batch, and a mask's second axis is its pixels.
    lists = {expected[name].shape for name in ranked if expected[name].dtype.kind == "f"}
    for name, counts in ranked.items():
        shape = expected[name].shape
        if actual[name].shape != shape or 0 in shape:
            continue
        for axis, size in enumerate(shape[:1] if shape[:1] in lists else shape):
            is_first_long_axis = max(shape[:axis], default=1) == 1 or (axis == 1 and len(shape) > 2)
            if size > 1 and (size in counts or (None in counts and is_first_long_axis)):
                groups[axis, shape[: axis + 1]].append(name)
    return groups


def _compare(name: str, actual: np.ndarray, expected: np.ndarray, limit: Limit) -> Comparison:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        got, wanted = (f"{array.dtype} {format_shape(array.shape)}" for array in (actual, expected))
        return Comparison(name, False, _HUGE, _HUGE, _HUGE, f"is {got}, and should be {wanted}")
    if expected.size == 0:
        return Comparison(name, True, 0, 0, 0)
    with np.errstate(all="ignore"):
        is_same = (actual == expected) | ((actual != actual) & (expected != expected))
        difference = np.where(is_same, 0, actual.astype(float) - expected.astype(float))
        least = 0 if expected.dtype.kind == "f" else 1  # Large integers may be one float.
        error = np.where(
            is_same, 0, np.nan_to_num(np.maximum(abs(difference), least), nan=_HUGE, posinf=_HUGE)
        )
        share = np.minimum(np.where(is_same, 0, error / limit.largest), _HUGE)
    note = ""
    if share.max() > 1:
        worst = tuple(map(int, np.unravel_index(share.argmax(), share.shape)))
        note = (
            f"{np.count_nonzero(share > 1)} of {share.size} values are off; at {list(worst)} "
            f"it gives {actual[worst]:.6g} for {expected[worst]:.6g}"
        )
    elif np.all(expected != expected):
        note = ALL_NAN
    elif share.any():
        note = _systematic_error(difference, expected, limit)
    return Comparison(
        name, not note, float(error.max()), float(error.mean()), float(share.max()), note
    )


def is_noisy(limit: Limit) -> bool:
    return bool((limit.noise or 0) > MUCH_NOISE and limit.largest.size >= _ENOUGH_TO_AVERAGE)


def _systematic_error(difference: np.ndarray, expected: np.ndarray, limit: Limit) -> str:
    """Rounding scatters, so errors that each pass may still be too many, or all on one side."""
    if limit.unit is None or limit.means is None:
        return ""
    bands = Bands(expected)
    found = np.abs(np.concatenate(mean_errors(bands, difference / limit.unit), axis=1))
    if np.any(is_over := found > limit.means):
        with np.errstate(divide="ignore"):
            shares = np.divide(found, limit.means, out=np.zeros(found.shape), where=is_over)
        kind, group = np.unravel_index(shares.argmax(), shares.shape)
        what, where = KINDS_OF_MEAN[kind], bands.describe(int(group))
        return f"the {what} in {where} is {shares.max():.0%} of what rounding explains"
    if (
        is_noisy(limit)
        and (share := relative_size(bands, abs(difference))) > _LARGEST_RELATIVE_ERROR
    ):
        return f"the errors are {share:.0%} of the values, which is no match at any noise"
    return ""
