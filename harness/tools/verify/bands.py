"""Sorting an output's elements into groups whose rounding errors are alike."""

from functools import cached_property

import numpy as np

# A slice holds another kind of value than the largest if it peaks this many times lower.
_SEPARATION = 4
# A smaller slice may peak low by chance, and its mean error says no more than its largest.
_SMALLEST_SLICE = 8
_SMALLEST_CLASS = 64
_OCTAVES = 32


class Bands:
    """A *band* is a slice with its own kind of value, such as one class's scores beside boxes.

    A *class* is the elements of a band that have the same exponent.
    """

    def __init__(self, reference: np.ndarray) -> None:
        self.shape = reference.shape
        self.magnitude = np.nan_to_num(np.abs(reference.astype(float)), nan=0, posinf=0)
        self.sign = (reference > 0).astype(np.int8) - (reference < 0)
        self._axis, self._peaks = _band_axis(self.magnitude)
        # The slices that peak near the top share a band.
        is_top = self._peaks >= self._peaks.max() / _SEPARATION
        self._band_of_slice = np.where(is_top, is_top.argmax(), np.arange(is_top.size))
        self._peaks = np.where(is_top, self._peaks.max(), self._peaks)

    def _spread(self, per_slice: np.ndarray) -> np.ndarray:
        return per_slice.reshape([-1 if n == self._axis else 1 for n in range(len(self.shape))])

    @cached_property
    def _slice_medians(self) -> np.ndarray:
        """Of the magnitudes that are not zero."""
        rows = self.magnitude if self._axis is None else np.moveaxis(self.magnitude, self._axis, 0)
        rows = np.sort(rows.reshape(self._peaks.size, -1))
        middle = rows.shape[1] - 1 - np.count_nonzero(rows, axis=1) // 2
        return rows[np.arange(len(rows)), middle]

    @property
    def typical(self) -> np.ndarray:
        """The median magnitude around each element. It broadcasts to the output."""
        return self._spread(self._slice_medians)

    def _class_of(self, magnitude: np.ndarray) -> np.ndarray:
        below = np.frexp(self._spread(self._peaks))[1] - np.frexp(magnitude)[1]
        octave = np.where(magnitude > 0, np.minimum(below, _OCTAVES - 2), _OCTAVES - 1)
        return self._spread(self._band_of_slice) * _OCTAVES + octave

    @cached_property
    def _classes(self) -> np.ndarray:
        return self._class_of(self.magnitude).ravel()

    @cached_property
    def _counts(self) -> np.ndarray:
        return self._class_sums(None)

    def _class_sums(self, values: np.ndarray | None) -> np.ndarray:
        """A row for each band, from its largest values down to its zeros."""
        weights = None if values is None else values.ravel()
        sums = np.bincount(self._classes, weights, self._peaks.size * _OCTAVES)
        return sums.reshape(-1, _OCTAVES)

    def pooled_rms(self, squares: np.ndarray) -> np.ndarray:
        """For each element, the root mean of `squares` in its class."""
        return self._smoothed(np.sqrt(self._class_sums(squares) / np.maximum(self._counts, 1)))

    def pooled_max(self, values: np.ndarray) -> np.ndarray:
        table = np.zeros(self._counts.size)
        np.maximum.at(table, self._classes, values.ravel())
        return self._smoothed(table.reshape(-1, _OCTAVES))

    def _smoothed(self, errors: np.ndarray) -> np.ndarray:
        """A class with few elements may look exact by chance, so it borrows from its neighbours:
        the absolute error of smaller values, and the relative error of larger ones."""
        errors = np.maximum.accumulate(errors[:, ::-1], axis=1)[:, ::-1]
        scale = 2.0 ** np.arange(_OCTAVES)
        errors = (np.maximum.accumulate(errors * scale, axis=1) / scale).ravel()
        # A zero is most often a Relu's, and hides a value of ordinary size.
        of_zeros = errors[self._class_of(self.typical)]
        return np.where(self.magnitude > 0, errors[self._classes].reshape(self.shape), of_zeros)

    def band_means(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean of `values` in each band, and its number of elements."""
        sums, counts = self._class_sums(values).sum(axis=1), self._counts.sum(axis=1)
        return sums[counts > 0] / counts[counts > 0], counts[counts > 0]

    @cached_property
    def _reductions(self) -> list[tuple[int, ...]]:
        """The axes to average over for the whole output, each axis's slices, and the rows."""
        axes = tuple(n for n, size in enumerate(self.shape) if size > 1)
        parts = [*(tuple(n for n in axes if n != kept) for kept in axes), axes[-1:]]
        large = (p for p in parts if np.prod([self.shape[n] for n in p]) >= _SMALLEST_SLICE)
        return list(dict.fromkeys([axes, *large]))

    def group_means(self, values: np.ndarray) -> list[np.ndarray]:
        """Means over the large classes, and then over each way of slicing the output."""
        large = self._counts >= _SMALLEST_CLASS
        slices = (np.ravel(values.mean(axis=axes)) for axes in self._reductions)
        return [self._class_sums(values)[large] / self._counts[large], *slices]

    def grouping(self) -> tuple[np.ndarray, list[tuple[int, list[int]]]]:
        """The groups of `group_means`, as data: each element's large class or -1, and for each way
        of slicing, its first group and the shape of its means."""
        large = (self._counts >= _SMALLEST_CLASS).ravel()
        classes = np.where(large, np.cumsum(large) - 1, -1)[self._classes].reshape(self.shape)
        first, slicings = int(large.sum()), []
        for axes in self._reductions:
            shape = [1 if n in axes else size for n, size in enumerate(self.shape)]
            slicings.append((first, shape))
            first += int(np.prod(shape))
        return classes, slicings

    def describe(self, group: int) -> str:
        """`group` counts through the arrays of `group_means`."""
        classes, slicings = self.grouping()
        if group < slicings[0][0]:
            members = np.flatnonzero(classes == group)
            sizes, at = self.magnitude.flat[members], np.unravel_index(members[0], self.shape)
            return f"values of size {sizes.min():.2g} to {sizes.max():.2g}, as at {_index(at)}"
        if group == slicings[0][0]:
            return "the whole output"
        number = max(n for n, (first, _) in enumerate(slicings) if first <= group)
        (first, shape), axes = slicings[number], self._reductions[number]
        at = np.unravel_index(group - first, shape)
        return _index(tuple(":" if n in axes else position for n, position in enumerate(at)))


def _index(positions: tuple[object, ...]) -> str:
    return f"[{', '.join(map(str, positions))}]"


def _band_axis(magnitude: np.ndarray) -> tuple[int | None, np.ndarray]:
    """The axis that best separates large values from small, if any does, and its slices' peaks."""
    whole = magnitude.max()
    best: tuple[int | None, np.ndarray] = None, np.array([whole])
    tightest = whole / _SEPARATION
    for axis in range(magnitude.ndim if whole else 0):
        peaks = magnitude.max(tuple(n for n in range(magnitude.ndim) if n != axis))
        typical = np.exp(np.log(peaks[peaks > 0]).mean())
        if typical < tightest and magnitude.size >= _SMALLEST_SLICE * peaks.size:
            best, tightest = (axis, peaks), typical
    return best
