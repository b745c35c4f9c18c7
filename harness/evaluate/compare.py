"""Comparing one run's outputs with the reference's."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from harness.evaluate.rows import match_rows
from harness.evaluate.tolerance import MOST_STEPS, Tolerance, step_of
from harness.options import Feeds, format_shape

# Rounding scatters. An error that is near the limit everywhere is a bias, and so a fault.
_LARGEST_MEAN_SHARE, _ENOUGH_TO_AVERAGE = 0.25, 64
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
) -> list[Comparison]:
    """`steps` are those of a quantised model's outputs."""
    given = steps if steps and tolerance.is_default else {}
    units = {name: step_of(expected[name], step) for name, step in given.items()}
    allowed = {name: tolerance.allowed(array, units.get(name)) for name, array in expected.items()}

    def one(name: str, array: np.ndarray) -> Comparison:
        result = _compare(name, array, expected[name], allowed[name], tolerance.is_default)
        if result.passed and np.any(units.get(name, 0)):
            count = result.tolerance_used * MOST_STEPS
            return replace(result, note=f"within {count:.1f} quantisation steps")
        return result

    results = {name: one(name, actual[name]) for name in expected}
    for (axis, _), names in _row_groups(actual, expected, ranked or {}).items():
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


def _row_groups(
    actual: Feeds, expected: Feeds, ranked: Mapping[str, set[int | None]]
) -> dict[tuple[int, tuple[int, ...]], list[str]]:
    """Outputs whose rows belong together, such as boxes, scores and labels, move together."""
    groups = defaultdict(list)
    for name, counts in ranked.items():
        shape = expected[name].shape
        if actual[name].shape != shape or 0 in shape:
            continue
        for axis, size in enumerate(shape):
            is_first_long_axis = max(shape[:axis], default=1) == 1 or (axis == 1 and len(shape) > 2)
            if size > 1 and (size in counts or (None in counts and is_first_long_axis)):
                groups[axis, shape[: axis + 1]].append(name)
    return groups


def _compare(
    name: str, actual: np.ndarray, expected: np.ndarray, allowed: np.ndarray, checks_bias: bool
) -> Comparison:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        got, wanted = (f"{array.dtype} {format_shape(array.shape)}" for array in (actual, expected))
        return Comparison(name, False, _HUGE, _HUGE, _HUGE, f"is {got}, and should be {wanted}")
    if expected.size == 0:
        return Comparison(name, True, 0, 0, 0)
    with np.errstate(all="ignore"):
        is_same = (actual == expected) | ((actual != actual) & (expected != expected))
        distance = np.abs(actual.astype(float) - expected.astype(float))
        least = 0 if expected.dtype.kind == "f" else 1  # Large integers may be one float.
        error = np.where(
            is_same, 0, np.nan_to_num(np.maximum(distance, least), nan=_HUGE, posinf=_HUGE)
        )
        share = np.minimum(np.where(is_same, 0, error / allowed), _HUGE)
    note = ""
    if share.max() > 1:
        worst = tuple(map(int, np.unravel_index(share.argmax(), share.shape)))
        note = (
            f"{np.count_nonzero(share > 1)} of {share.size} values are off; at {list(worst)} "
            f"it gives {actual[worst]:.6g} for {expected[worst]:.6g}"
        )
    elif checks_bias and share.size >= _ENOUGH_TO_AVERAGE and share.mean() > _LARGEST_MEAN_SHARE:
        note = f"the mean error is {share.mean():.0%} of the limit, which rounding does not explain"
    return Comparison(
        name, not note, float(error.max()), float(error.mean()), float(share.max()), note
    )
