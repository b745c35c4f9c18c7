"""What a launch should give at some of its elements, in numpy and float64."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from harness.compiler.lowering.layers import (
    Convolution,
    Copy,
    Earlier,
    Layer,
    Normalise,
    Pool,
    Product,
    View,
)

_erf = np.vectorize(math.erf)
_STEPS: dict[str, Callable[..., Any]] = {
    "astype": lambda x: x.astype(np.float16).astype(float),
    "erf": _erf,
    "gelu": lambda x: x * (1 + _erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "leakyrelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
}


class LayerReference:
    """`weights` are as the launch reads them; `tensors` give the data of each argument."""

    def __init__(
        self, layers: Sequence[Layer], weights: View | None, tensors: Mapping[Any, np.ndarray]
    ) -> None:
        self._layers, self._weights, self._tensors = layers, weights, tensors

    def values(self, index: int, rows: np.ndarray, channels: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            values = [self._core(index, rows[:, None], channels[:, None])]
            for step in self._layers[index].steps:
                operands = [
                    values[x.index]
                    if isinstance(x, Earlier)
                    else self._read(x, rows, channels)
                    if isinstance(x, View)
                    else x
                    for x in step.operands
                ]
                values.append((_STEPS.get(step.op) or getattr(np, step.op))(*operands))
        return values[-1]

    def _read(self, view: View | None, *at: Any) -> np.ndarray:
        assert view is not None
        places = np.broadcast_to(view.layout.index(*at), np.broadcast_shapes(*map(np.shape, at)))
        return self._tensors[view.base].ravel()[places].astype(float)

    def _core(self, index: int, rows: np.ndarray, channels: np.ndarray) -> np.ndarray:
        core = self._layers[0].core
        column = channels + sum(layer.shape[1] for layer in self._layers[:index])
        if isinstance(core, Copy):
            return self._read(core.x, rows, channels)[:, 0]
        if isinstance(core, Normalise):
            whole = self._read(core.x, rows, np.arange(core.x.shape[1]))
            own = self._read(core.x, rows, channels)[:, 0]
            if core.epsilon is None:
                return np.exp(own) / np.exp(whole).sum(1)
            return (own - whole.mean(1)) / np.sqrt(whole.var(1) + core.epsilon)
        if isinstance(core, Product):
            (batch, row), depth = divmod(rows, core.a.shape[1]), np.arange(core.a.shape[2])
            b = self._read(self._weights, batch, depth, column)
            return (self._read(core.a, batch, row, depth) * b).sum(1)
        if isinstance(core, Convolution):
            return self._convolution(core, rows, column)
        taps = np.hstack(self._window(core, rows, channels, math.nan, times=index + 1))
        if core.is_max:
            return np.nanmax(taps, 1)
        return np.nansum(taps, 1) / taps.shape[1] if core.counts_padding else np.nanmean(taps, 1)

    def _convolution(self, core: Convolution, rows: np.ndarray, column: np.ndarray) -> np.ndarray:
        depth, columns = core.weights.shape[2], sum(layer.shape[1] for layer in self._layers)
        group, within = divmod(column, columns // core.groups)
        patch = np.hstack(self._window(core, rows, group * depth + np.arange(depth), 0))
        patch, taps = patch.astype(core.weights.dtype).astype(float), np.arange(patch.shape[1])
        at = (taps, column) if core.is_depthwise else (group, taps, within)
        return (patch * self._read(self._weights, *at)).sum(1)

    def _window(
        self,
        core: Convolution | Pool,
        rows: np.ndarray,
        channels: np.ndarray,
        fill: float,
        times: int = 1,
    ) -> list[np.ndarray]:
        """The input under each tap, of a window applied `times` times over."""
        window, (height, width) = core.window, core.x.shape[1:3]
        image, *steps = np.unravel_index(rows, (core.x.shape[0], *window.steps))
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
            np.where(in_y & in_x, self._read(core.x, image, y * in_y, x * in_x, channels), fill)
            for (y, in_y), (x, in_x) in itertools.product(*reach)
        ]
