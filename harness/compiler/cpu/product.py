"""Convolutions and matrix products, as tiles of pixels by channels that stay in registers.

A tile lies within one output row, so its inputs are at fixed distances from one address. Tiles at
a row's ends get code of their own, which leaves out the taps that fall in the padding: no padded
copy is made, and no zero is multiplied. A matrix product is a 1x1 convolution of one row.
"""

import itertools
import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm.script.ir_builder import tirx as T

from harness.compiler.cpu.target import Cpu
from harness.compiler.cpu.vectors import Vectors
from harness.compiler.dataflow import constant, is_constant
from harness.compiler.lowering.layers import Convolution, Kernel, Layer, Product, View, Window
from harness.compiler.lowering.layout import Layout
from harness.compiler.lowering.tir import KernelWriter, loop, when

_WEIGHTS_THAT_STAY_CACHED = 256 << 10
Taps = tuple[int, tuple[range, ...]]


@dataclass(frozen=True)
class Tile:
    pixels: int
    vectors: int


def choose_tile(cpu: Cpu, width: int, vectors: int) -> Tile:
    """The shape with the fewest cycles a row: two FMAs and two loads a cycle, four of latency."""

    def cycles(tile: Tile) -> tuple[float, float]:
        whole, rest = divmod(width, tile.pixels)
        sizes = [(tile.pixels, whole), (rest, bool(rest))]
        panels = math.ceil(vectors / tile.vectors)
        busy = sum(max(n * tile.vectors, n + tile.vectors, 10) / 2 * times for n, times in sizes)
        loads = sum((n + 2 * tile.vectors) * times for n, times in sizes)
        return panels * (busy + loads / 16), tile.pixels

    tiles = [
        Tile(pixels, count)
        for count in range(1, min(vectors, 4) + 1)
        for pixels in range(1, min(width, 16) + 1)
        if (pixels + 1) * count + 1 <= cpu.registers
    ]
    return min(tiles, key=cycles)


def product_kernel(layer: Layer, cpu: Cpu) -> Kernel:
    core = layer.core
    weights: np.ndarray | None
    if isinstance(core, Convolution):
        name, x, window, groups, weights = "conv", core.x, core.window, core.groups, core.weights
    else:
        assert isinstance(core, Product)
        (batch, rows, _), axes = core.a.shape, core.a.layout.axes
        x = View(core.a.base, Layout((axes[0], (), *axes[1:]), core.a.layout.offset))
        name, window, groups = "matmul", Window((1, 1), (1, 1), (1, 1), (0, 0), (1, rows)), 1
        is_fixed = is_constant(core.b.base) and batch == 1
        weights = core.b.elements()[None] if is_fixed else None
    vectors = Vectors.covering(layer.shape[1] // groups, cpu.lanes, groups)
    tile = choose_tile(cpu, window.steps[1], vectors.count)
    plan = _Plan(layer, x, window, groups, vectors, tile)
    b = core.b if isinstance(core, Product) and weights is None else None
    source = b.base if b else constant(plan.packed(np.asarray(weights)))
    writer = KernelWriter.for_layers(name, [layer], x.base, source)

    def weight(image: Any, panel: Any, row: Any, vector: int) -> Any:
        if b:
            start = vectors.start(panel * tile.vectors + vector)
            return vectors.read(writer, b, image, row, start)
        group, within = panel // plan.panels_per_group, panel % plan.panels_per_group
        column = group * vectors.count + T.min(within * tile.vectors + vector, vectors.count - 1)
        at = column * plan.depth_of_all_taps + row
        return vectors.load(writer[source], at * vectors.lanes)

    with writer.body():
        plan.write(writer, weight)
    return writer.kernel()


@dataclass(frozen=True)
class _Plan:
    layer: Layer
    x: View
    window: Window
    groups: int
    vectors: Vectors
    tile: Tile

    @property
    def depth(self) -> int:
        return self.x.shape[3] // self.groups

    @property
    def depth_of_all_taps(self) -> int:
        return math.prod(self.window.kernel) * self.depth

    @property
    def panels_per_group(self) -> int:
        return math.ceil(self.vectors.count / self.tile.vectors)

    def packed(self, weights: np.ndarray) -> np.ndarray:
        """Each vector of output channels from top to bottom. Every tile can read that, so all
        specialisations share it."""
        starts = [self.vectors.start(n) for n in range(self.vectors.count)]
        first = np.add.outer(np.arange(self.groups) * self.vectors.channels, starts)
        columns = np.add.outer(first, np.arange(self.vectors.lanes))
        panels = columns.reshape(-1, self.vectors.lanes)
        return weights.reshape(self.depth_of_all_taps, -1)[:, panels].transpose(1, 0, 2)

    def write(self, writer: KernelWriter, weight: Callable[..., Any]) -> None:
        (height, width), tile, vectors = self.window.steps, self.tile, self.vectors
        rows, tiles = self.x.shape[0] * height, math.ceil(width / tile.pixels)
        panels = self.groups * self.panels_per_group
        weight_bytes = 4 * self.depth_of_all_taps * vectors.channels * self.groups
        with T.parallel(0, rows * tiles * panels) as task:
            if weight_bytes <= _WEIGHTS_THAT_STAY_CACHED:
                place, panel = task // panels, task % panels
            else:
                panel, place = task // (rows * tiles), task % (rows * tiles)
            panel, row, index = T.bind(panel), T.bind(place // tiles), T.bind(place % tiles)
            size = tile.pixels * tile.vectors * vectors.lanes
            spilled = T.alloc_buffer((size,), "float32", scope="local")
            for taps, run in itertools.groupby(range(tiles), self._taps_inside):
                alike = list(run)
                with when(len(alike) == tiles or T.And(index >= alike[0], index <= alike[-1])):
                    self._accumulate(writer, weight, (panel, row, index), taps, spilled)
            start = index * tile.pixels
            length = T.min(width - start, tile.pixels)
            with loop(0, tile.vectors) as vector, loop(0, length) as pixel:
                within = vectors.start(panel % self.panels_per_group * tile.vectors + vector)
                channel = panel // self.panels_per_group * vectors.channels + within
                value = vectors.load(spilled, (pixel * tile.vectors + vector) * vectors.lanes)
                vectors.finish(writer, self.layer, value, row * width + start + pixel, channel)

    def _taps_inside(self, index: int) -> Taps:
        """A tile's length and, for each column of the kernel, its pixels that are not padding."""
        start = index * self.tile.pixels
        length = min(self.tile.pixels, self.window.steps[1] - start)
        columns = []
        for tap in range(self.window.kernel[1]):
            sources = [self.window.position(1, start + pixel, tap) for pixel in range(length)]
            columns.append(range(*(bisect_left(sources, edge) for edge in (0, self.x.shape[2]))))
        return length, tuple(columns)

    def _accumulate(
        self,
        writer: KernelWriter,
        weight: Callable[..., Any],
        task: tuple[Any, Any, Any],
        taps: Taps,
        spilled: Any,
    ) -> None:
        (panel, row, index), (length, pixels_by_tap) = task, taps
        window, vectors, lanes = self.window, self.vectors, self.vectors.lanes
        image, step = row // window.steps[0], row % window.steps[0]
        first_channel = panel // self.panels_per_group * self.depth
        count = length * self.tile.vectors
        sums = T.alloc_buffer((count * lanes,), "float32", scope="local")
        with T.unroll(0, count) as slot:
            T.buffer_store(sums, vectors.splat(0), vectors.span(slot * lanes))

        def multiply(tap_y: Any, tap_x: Any, channel: Any, pixels: range) -> None:
            depth = (tap_y * window.kernel[1] + tap_x) * self.depth + channel
            factors = [T.bind(weight(image, panel, depth, n)) for n in range(self.tile.vectors)]
            y, x = (
                window.position(0, step, tap_y),
                window.position(1, index * self.tile.pixels, tap_x),
            )
            origin = T.bind(self.x.layout.index(image, y, x, first_channel + channel))
            with T.unroll(pixels.start, pixels.stop) as pixel:
                at = origin + pixel * (window.strides[1] * self.x.layout.stride(2))
                value = vectors.load(writer[self.x.base], at, stride=0)
                for vector, factor in enumerate(factors):
                    start = (pixel * self.tile.vectors + vector) * lanes
                    total = T.fma(value, factor, vectors.load(sums, start))
                    T.buffer_store(sums, total, vectors.span(start))

        with loop(0, window.kernel[0]) as tap_y:
            y = window.position(0, step, tap_y)
            with when(T.And(y >= 0, y < self.x.shape[1])):
                for pixels, run in itertools.groupby(enumerate(pixels_by_tap), lambda tap: tap[1]):
                    columns = [column for column, _ in run]
                    if pixels:
                        with (
                            loop(columns[0], columns[-1] + 1) as tap_x,
                            loop(0, self.depth) as channel,
                        ):
                            multiply(tap_y, tap_x, channel, pixels)
        with T.unroll(0, count) as slot:
            T.buffer_store(spilled, vectors.load(sums, slot * lanes), vectors.span(slot * lanes))
