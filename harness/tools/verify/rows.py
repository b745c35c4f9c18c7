"""Matching ranked rows as sets: scores that nearly tie come out in either order."""

from collections.abc import Sequence

import numpy as np


def match_rows(
    actual: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
    allowed: Sequence[np.ndarray],
    axis: int,
) -> tuple[np.ndarray, np.ndarray]:
    """For outputs that share their axes up to `axis`, which actual row stands for each expected.

    The second result marks expected rows that lost a near-tie for the last place.
    """
    leading = expected[0].shape[: axis + 1]
    got, wanted, slack = (as_rows(arrays, axis) for arrays in (actual, expected, allowed))
    order, displaced = np.empty(leading, int), np.zeros(leading, bool)
    for at in np.ndindex(leading[:-1]):
        order[at], displaced[at] = _match(got[at], wanted[at], slack[at])
    return order, displaced


def as_rows(arrays: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """Side by side, with all that follows `axis` as columns."""
    leading = arrays[0].shape[: axis + 1]
    return np.concatenate([array.reshape(*leading, -1).astype(float) for array in arrays], axis=-1)


def _match(got: np.ndarray, wanted: np.ndarray, slack: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count = len(wanted)
    scores = ranking_columns(wanted, slack)
    # However near-ties fall, the n-th best score stays where it is.
    if not np.all(np.abs(got - wanted)[:, scores] <= slack[:, scores]):
        return np.arange(count), np.zeros(count, bool)
    candidates = []
    for row in range(count):
        distance = np.abs(got - wanted[row])
        near = np.flatnonzero((distance <= slack[row]).all(axis=1))
        candidates.append(near[np.argsort(distance[near].sum(axis=1), kind="stable")].tolist())
    order = _assignment(candidates)
    lost = order < 0
    order[lost] = np.setdiff1d(np.arange(count), order)
    last = np.abs(wanted - wanted[-1])[:, scores] <= slack[:, scores]
    rival = np.abs(got[order] - wanted[-1])[:, scores] <= slack[:, scores]
    displaced = lost & last.all(axis=1) & rival.all(axis=1) & scores.any()
    # If most rows need this excuse, it could excuse anything.
    return order, displaced & (2 * displaced.sum() <= count)


def ranking_columns(wanted: np.ndarray, slack: np.ndarray) -> np.ndarray:
    steps = np.diff(wanted, axis=0)
    is_sorted = (steps <= 0).all(axis=0) | (steps >= 0).all(axis=0)
    is_measured = (slack > 0).all(axis=0) & (wanted != np.round(wanted)).any(axis=0)
    # A few rows are in order by chance, in any column.
    return is_sorted & is_measured & (np.count_nonzero(steps, axis=0) >= 7)


def _assignment(candidates: list[list[int]]) -> np.ndarray:
    """A largest matching, by augmenting paths. -1 marks a row that has no partner."""
    partner, owner = np.full(len(candidates), -1), dict[int, int]()
    for start in range(len(candidates)):
        came_from: dict[int, int] = {}
        queue, free = [start], None
        while queue and free is None:
            row = queue.pop(0)
            for other in (other for other in candidates[row] if other not in came_from):
                came_from[other] = row
                if other not in owner:
                    free = other
                    break
                queue.append(owner[other])
        while free is not None and free >= 0:
            row = came_from[free]
            owner[free], partner[row], free = row, free, int(partner[row])
    return partner
