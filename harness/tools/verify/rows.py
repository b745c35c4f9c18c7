"""Matching ranked rows as sets: scores that nearly tie come out in either order."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np

# Boxes and scores come first and choose the partner, so that few pairs of masks are compared.
_FEW_COLUMNS = 64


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
    by_size = np.argsort([array.size for array in expected], kind="stable")
    got, wanted, slack = (
        as_rows([arrays[n] for n in by_size], axis) for arrays in (actual, expected, allowed)
    )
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
    if not np.all(np.abs(got[:, scores] - wanted[:, scores]) <= slack[:, scores]):
        return np.arange(count), np.zeros(count, bool)

    @cache
    def misfits(row: int, other: int) -> np.ndarray:
        """A few of the columns in which they lie too far apart."""
        columns = np.flatnonzero(~(np.abs(got[other] - wanted[row]) <= slack[row]))
        return columns[:: len(columns) // _FEW_COLUMNS + 1].copy()

    def nearest_first(row: int, others: np.ndarray, columns: np.ndarray) -> np.ndarray:
        distance = np.abs(got[np.ix_(others, columns)] - wanted[row, columns])
        near = np.flatnonzero((distance <= slack[row, columns]).all(axis=1))
        return others[near[np.argsort(distance[near].sum(axis=1), kind="stable")]]

    def candidates(row: int) -> Iterator[int]:
        left = nearest_first(row, np.arange(count), np.arange(min(_FEW_COLUMNS, wanted.shape[1])))
        while len(left):
            other, left = int(left[0]), left[1:]
            if len(columns := misfits(row, other)):
                # What ruled out one row rules out most others.
                left = nearest_first(row, left, columns)
            else:
                yield other

    order = _assignment(count, candidates)
    lost = order < 0
    order[lost] = np.setdiff1d(np.arange(count), order)
    last, rival = (
        np.abs(ranks - wanted[-1, scores]) <= slack[:, scores]
        for ranks in (wanted[:, scores], got[:, scores][order])
    )
    displaced = lost & last.all(axis=1) & rival.all(axis=1) & scores.any()
    # If most rows need this excuse, it could excuse anything.
    return order, displaced & (2 * displaced.sum() <= count)


def ranking_columns(wanted: np.ndarray, slack: np.ndarray) -> np.ndarray:
    steps = np.diff(wanted, axis=0)
    is_sorted = (steps <= 0).all(axis=0) | (steps >= 0).all(axis=0)
    is_measured = (slack > 0).all(axis=0) & (wanted != np.round(wanted)).any(axis=0)
    # A few rows are in order by chance, in any column.
    return is_sorted & is_measured & (np.count_nonzero(steps, axis=0) >= 7)


def _assignment(count: int, candidates: Callable[[int], Iterator[int]]) -> np.ndarray:
    """A largest matching, by augmenting paths. -1 marks a row that has no partner."""
    partner, owner = np.full(count, -1), dict[int, int]()
    for start in range(count):
        came_from: dict[int, int] = {}
        queue, free = [start], None
        while queue and free is None:
            row = queue.pop(0)
            for other in (other for other in candidates(row) if other not in came_from):
                came_from[other] = row
                if other not in owner:
                    free = other
                    break
                queue.append(owner[other])
        while free is not None and free >= 0:
            row = came_from[free]
            owner[free], partner[row], free = row, free, int(partner[row])
    return partner
