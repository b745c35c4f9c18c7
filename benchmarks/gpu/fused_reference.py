"""What a launch should give at some of its elements, in numpy and float64."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from harness.transforms.fused_op import (
    Convolution,
    Copy,
    Earlier,
    FusedOp,
    Matmul,
    Normalise,
    Pool,
    View,
)

_erf = np.vectorize(math.erf)
_EPILOGUE_OPS: dict[str, Callable[..., Any]] = {
    "astype": lambda x: x.astype(np.float16).astype(float),
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
}


class FusedOpReference:
    """`weights` are as the launch reads them; `tensors` give the data of each argument."""

    def __init__(
        self, fused_ops: Sequence[FusedOp], weights: View | None, tensors: Mapping[Any, np.ndarray]
    ) -> None:
        self._fused_ops, self._weights, self._tensors = fused_ops, weights, tensors

    def values(self, index: int, rows: np.ndarray, channels: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            values = [self._anchor(index, rows[:, None], channels[:, None])]
            for step in self._fused_ops[index].epilogue:
                operands = [
                    values[x.index]
                    if isinstance(x, Earlier)
                    else self._read(x, rows, channels)
                    if isinstance(x, View)
                    else x
                    for x in step.operands
                ]
                values.append((_EPILOGUE_OPS.get(step.op) or getattr(np, step.op))(*operands))
        return values[-1]

    def _read(self, view: View | None, *at: Any) -> np.ndarray:
        assert view is not None
        places = np.broadcast_to(view.layout.index(*at), np.broadcast_shapes(*map(np.shape, at)))
        return self._tensors[view.base].ravel()[places].astype(float)

    def _anchor(self, index: int, rows: np.ndarray, channels: np.ndarray) -> np.ndarray:
        anchor = self._fused_ops[0].anchor
        column = channels + sum(fused.shape[1] for fused in self._fused_ops[:index])
        if isinstance(anchor, Copy):
            return self._read(anchor.x, rows, channels)[:, 0]
        if isinstance(anchor, Normalise):
            whole = self._read(anchor.x, rows, np.arange(anchor.x.shape[1]))
            own = self._read(anchor.x, rows, channels)[:, 0]
            if anchor.epsilon is None:
                return np.exp(own) / np.exp(whole).sum(1)
            return (own - whole.mean(1)) / np.sqrt(whole.var(1) + anchor.epsilon)
        if isinstance(anchor, Matmul):
            (batch, row), k_size = divmod(rows, anchor.a.shape[1]), np.arange(anchor.a.shape[2])
            b = self._read(self._weights, batch, k_size, column)
            return (self._read(anchor.a, batch, row, k_size) * b).sum(1)
        if isinstance(anchor, Convolution):
            return self._convolution(anchor, rows, column)
        taps = np.hstack(self._window(anchor, rows, channels, math.nan, times=index + 1))
        if anchor.is_max:
            return np.nanmax(taps, 1)
        return np.nansum(taps, 1) / taps.shape[1] if anchor.counts_padding else np.nanmean(taps, 1)

    def _convolution(self, anchor: Convolution, rows: np.ndarray, column: np.ndarray) -> np.ndarray:
        k_size, columns = anchor.weights.shape[2], sum(fused.shape[1] for fused in self._fused_ops)
        group, within = divmod(column, columns // anchor.groups)
        patch = np.hstack(self._window(anchor, rows, group * k_size + np.arange(k_size), 0))
        patch, taps = patch.astype(anchor.weights.dtype).astype(float), np.arange(patch.shape[1])
        at = (taps, column) if anchor.is_depthwise else (group, taps, within)
        return (patch * self._read(self._weights, *at)).sum(1)

    def _window(
        self,
        anchor: Convolution | Pool,
        rows: np.ndarray,
        channels: np.ndarray,
        fill: float,
        times: int = 1,
    ) -> list[np.ndarray]:
        """The input under each tap, of a window applied `times` times over."""
        window, (height, width) = anchor.window, anchor.x.shape[1:3]
        image, *steps = np.unravel_index(rows, (anchor.x.shape[0], *window.output_size))
        reach = []
        for axis, size in enumerate((height, width)):
            spots = [(steps[axis], True)]
            for _ in range(times):
                moved = (
                    (window.position(axis, at, tap), ok)
                    for at, ok in spots
                    for tap in range(window.kernel[axis])
                )
                spots = [(at, ok & (at >= 0) & (at < size)) for at, ok in moved]
            reach.append(spots)
        return [
            np.where(in_y & in_x, self._read(anchor.x, image, y * in_y, x * in_x, channels), fill)
            for (y, in_y), (x, in_x) in itertools.product(*reach)
        ]
