"""Convolutions and matmuls on 8-bit or bfloat16 operands, by dot products.

A task is a block of the result by a panel of its columns. The inputs under the block are copied to
scratch memory once, with their padding, in the type that the dot product takes. Every tap then
lies at a fixed distance. A matmul is a convolution of an image with one row.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from tvm import tirx
from tvm.script.ir_builder import tirx as T

from harness.backends.cpu.dots import Dot, choose_dot, viewed
from harness.backends.cpu.finish import Spilled, finish_tile
from harness.backends.cpu.lookup import tabulated
from harness.backends.cpu.matmul import ENOUGH_TASKS, Body, pitch_for
from harness.backends.cpu.scratch import is_stale, local, scratch
from harness.backends.cpu.target import Cpu
from harness.backends.cpu.tile import LINE, Sums, Tile, packed, prefetch, tiles_for
from harness.backends.cpu.vectors import Vectors, zero_point
from harness.ops.window import Window
from harness.support.relax.exprs import constant
from harness.support.sizes import at_optimum, bounds, ceil_div, is_fixed
from harness.transforms.arithmetic import opaque
from harness.transforms.fused_op import Convolution, FusedOp, View
from harness.transforms.tir import KernelWriter, loop, when

_BLOCK_WORDS, _NEAR_WORDS, _FEWEST_LANES = 32 << 10, 8 << 10, 4
_MOST_PIXELS, _LEAST_RANGED_PIXELS, _MOST_COPIES = 2048, 32, 4


@dataclass(frozen=True)
class _Plan:
    """A block has `height` by `width` results, and a tile lies within one of its rows."""

    x: View
    window: Window
    groups: int
    dot: Dot
    vectors: Vectors
    tile: Tile
    height: int = 1
    width: int = 1

    @property
    def channels(self) -> int:
        return self.x.shape[3] // self.groups

    @property
    def words(self) -> int:
        """Of one group at one pixel."""
        return math.ceil(self.channels / self.dot.depth)

    @property
    def k_size(self) -> int:
        return math.prod(self.window.kernel) * self.words

    @property
    def lanes(self) -> int:
        return max(self.vectors.lanes, _FEWEST_LANES)

    @property
    def pitch(self) -> int:
        words = self.groups * self.words
        return pitch_for(words) if words >= 4 * LINE else words

    @property
    def per_group(self) -> int:
        return math.ceil(self.vectors.count / self.tile.vectors)

    @property
    def panels(self) -> int:
        return self.groups * self.per_group

    @property
    def tiles(self) -> int:
        """Of a block."""
        return self.height * self.width // self.tile.rows

    @property
    def fetched(self) -> int:
        """The words of the next panel that each step prefetches. Faster, and memory would stall."""
        return min(math.ceil(self.tile.vectors * self.lanes / self.tiles), LINE)

    def reach(self, axis: int, count: Any) -> Any:
        """The inputs under `count` results."""
        window = self.window
        return (
            (count - 1) * window.strides[axis]
            + (window.kernel[axis] - 1) * window.dilations[axis]
            + 1
        )

    @property
    def block_words(self) -> int:
        return self.reach(0, self.height) * self.reach(1, self.width) * self.pitch

    @cached_property
    def typical(self) -> list[int]:
        """The result's batch, height and width. A block must serve more than a tiny optimum has."""
        sizes = [max(at_optimum(size), 1) for size in (self.x.shape[0], *self.window.output_size)]
        width = self.window.output_size[1]
        return [*sizes[:2], min(max(sizes[2], _LEAST_RANGED_PIXELS), bounds(width)[1])]

    @property
    def blocks(self) -> int:
        images, height, width = self.typical
        return images * math.ceil(height / self.height) * math.ceil(width / self.width)

    @property
    def is_small(self) -> bool:
        return self.block_words <= _BLOCK_WORDS and self.height * self.width <= _MOST_PIXELS

    def copied_words(self) -> int:
        return self.blocks * self.block_words

    def smaller(self) -> Iterator["_Plan"]:
        """With the next lower block, and the next narrower one, that cover the image evenly."""
        _, height, width = self.typical
        for name, size, unit in (("height", height, 1), ("width", width, self.tile.rows)):
            if (own := getattr(self, name) // unit) > 1:
                units = math.ceil(size / unit)
                yield replace(
                    self, **{name: unit * math.ceil(units / math.ceil(units / (own - 1)))}
                )

    def cycles(self) -> float:
        """A panel that outgrows the nearest cache comes at half a vector a cycle."""
        tile = self.tile
        is_far = self.k_size * tile.vectors * self.lanes > _NEAR_WORDS
        step = max(tile.cycles, 2.5 * tile.vectors * is_far)
        return math.ceil(self.typical[2] / tile.rows) * self.per_group * step


def _without_strides(x: View, window: Window) -> tuple[View, Window]:
    """A strided 1x1 convolution copies only the pixels that it reads."""
    if window.kernel != (1, 1) or any(window.before + window.after):
        return x, window
    layout = x.layout
    for axis, (count, step) in enumerate(zip(window.output_size, window.strides, strict=True), 1):
        sliced = layout.slice(axis, 0, count, step)
        assert sliced, "A convolution's input is evenly strided."
        layout = sliced
    return replace(x, layout=layout), replace(window, strides=(1, 1))


def _plan(fused: FusedOp, cpu: Cpu) -> _Plan:
    x, dot = fused.source, choose_dot(cpu, fused.source.dtype, fused.weights)
    if isinstance(anchor := fused.anchor, Convolution):
        window, groups = anchor.window, anchor.groups
        x, window = _without_strides(x, window)
    else:
        window, groups = Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0), (1, fused.shape[0])), 1
        x = replace(x, layout=replace(x.layout, axes=((), *x.layout.axes)))
    vectors = Vectors.covering(fused.shape[1] // groups, cpu.lanes, groups)
    plan, roomy = (
        _Plan(x, window, groups, dot, vectors, Tile(1, 1)),
        replace(cpu, registers=cpu.registers - dot.spare),
    )
    tiles = tiles_for(roomy, plan.typical[2], vectors.count)
    plan = min((replace(plan, tile=tile) for tile in tiles), key=_Plan.cycles)
    width = math.ceil(plan.typical[2] / plan.tile.rows) * plan.tile.rows
    plan = whole = replace(plan, height=plan.typical[1], width=width)
    while not plan.is_small or plan.blocks * plan.panels < ENOUGH_TASKS:
        smaller = min(plan.smaller(), key=_Plan.copied_words, default=None)
        # Neighbouring blocks copy the same halo, which a wide dilation makes most of a block.
        if smaller is None or smaller.copied_words() > _MOST_COPIES * whole.copied_words():
            break
        plan = smaller
    return plan


def narrow_body(fused: FusedOp, cpu: Cpu) -> Body:
    plan, weights = _plan(fused, cpu), fused.weights
    # Behind each column's words comes its sum, with which the zero point is taken out.
    matrix = np.vstack([plan.dot.words(weights), weights.sum((0, 1), float)[None].astype(np.int32)])
    panels = packed(matrix, plan.vectors, plan.groups)
    source = constant(np.pad(panels, [(0, 0), (0, 0), (0, plan.lanes - plan.vectors.lanes)]))

    def write(writer: KernelWriter) -> None:
        down, across = map(ceil_div, plan.window.output_size, (plan.height, plan.width))
        with (
            plan.dot.in_scope(),
            T.parallel(0, plan.x.shape[0] * down * across * plan.panels) as number,
        ):
            block = T.bind(number // plan.panels)
            corner = (
                block // across // down,
                block // across % down * plan.height,
                block % across * plan.width,
            )
            task = _Task(plan, fused, writer, writer[source], *map(T.bind, corner))
            with when(plan.panels == 1 or is_stale(block)):
                task.copy_inputs(cpu)
            task.multiply(T.bind(number % plan.panels))

    name = f"{'conv' if isinstance(fused.anchor, Convolution) else 'matmul'}_{plan.dot.dtype}"
    return Body(name, (plan.x.base, source), plan.block_words, write, plan.dot.extension)


class _Task:
    def __init__(
        self, plan: _Plan, fused: FusedOp, writer: KernelWriter, weights: Any, *corner: Any
    ) -> None:
        self.plan, self.fused, self.writer, self.weights = plan, fused, writer, weights
        (self.image, self.top, self.left), dot = corner, plan.dot
        self.rows, self.columns = (
            most if is_fixed(size) and size % most == 0 else T.bind(T.min(size - first, most))
            for size, first, most in zip(
                plan.window.output_size, corner[1:], (plan.height, plan.width), strict=True
            )
        )
        data, self.dtype = scratch(plan.block_words).data, dot.dtype.replace("bfloat", "uint")
        self.words = T.decl_buffer((plan.block_words,), "int32", data=data)
        self.elements = T.decl_buffer((plan.block_words * dot.depth,), self.dtype, data=data)
        # Bytes keep their zero point, and move by 128 where the instruction wants the other sign.
        self.zero = T.bind(zero_point(writer, plan.x, "int32"))
        shift = 0 if plan.x.dtype == dot.dtype else 128 if dot.dtype == "uint8" else -128
        self.padding = self.zero + shift if dot.depth == 4 else tirx.const(0, "int32")

    def copy_inputs(self, cpu: Cpu) -> None:
        plan, x, window = self.plan, self.plan.x, self.plan.window
        left, count = T.bind(window.position(1, self.left, 0)), plan.reach(1, self.columns)
        with loop(0, plan.reach(0, self.rows)) as row:
            y = T.bind(window.position(0, self.top, 0) + row)
            start = T.bind(T.min(T.max(-left, 0), count))
            stop = T.max(T.min(x.shape[2] - left, count), start)
            stop = T.bind(tirx.Select(tirx.all(y >= 0, y < x.shape[1]), stop, start))
            line = T.bind(row * plan.reach(1, plan.width))
            if any(window.before + window.after):
                word = (self.padding & 255).astype("uint32") * tirx.const(0x01010101, "uint32")
                for ends in ((0, start), (stop, count)):
                    with loop(*((line + end) * plan.pitch for end in ends)) as at:
                        T.buffer_store(self.words, opaque(word).astype("int32"), [at])
            with loop(start, stop) as column, loop(0, plan.groups) as group:
                to = (line + column) * plan.pitch + group * plan.words
                origin = x.layout.index(self.image, y, left + column, group * plan.channels)
                self._copy_pixel(cpu, T.bind(origin), T.bind(to))

    def _copy_pixel(self, cpu: Cpu, origin: Any, to: Any) -> None:
        plan, source, depth = self.plan, self.writer[self.plan.x.base], self.plan.dot.depth
        stride, whole = plan.x.layout.stride(3), plan.channels // depth * depth
        first = 0
        if stride == 1 and whole:
            vectors, first = Vectors.covering(whole, cpu.lanes * depth), whole
            with loop(0, vectors.count) as vector:
                value = tirx.BufferLoad(source, vectors.span(origin + vectors.start(vector)))
                place = vectors.span(to * depth + vectors.start(vector))
                T.buffer_store(self.elements, self._converted(value), place)
        for start in range(first, plan.channels, depth):
            word = tirx.const(0, "uint32")
            for n in range(min(depth, plan.channels - start)):
                value = self._converted(source[origin + (start + n) * stride])
                word |= viewed(value, f"uint{32 // depth}").astype("uint32") << 32 // depth * n
            T.buffer_store(self.words, viewed(word, "int32"), [to + start // depth])

    def _converted(self, value: Any) -> Any:
        vectors = Vectors(1, value.ty.dtype.lanes)
        if self.dtype == "int16":
            return opaque(vectors.cast(value, "int16")) - vectors.splat(self.zero.astype("int16"))
        if self.plan.x.dtype != self.plan.dot.dtype:
            value = viewed(value, "uint8") ^ vectors.splat(tirx.const(0x80, "uint8"))
        return viewed(value, self.dtype)

    def multiply(self, panel: Any) -> None:
        plan, tile, vectors = self.plan, self.plan.tile, self.plan.vectors
        group, first = panel // plan.per_group, panel % plan.per_group * tile.vectors
        epilogue = tabulated(self.writer, self.fused, vectors)
        starts = [
            T.bind(
                (T.min(first + n, vectors.count - 1) + group * vectors.count) * (plan.k_size + 1)
            )
            for n in range(tile.vectors)
        ]
        count = (
            tile.vectors
            if vectors.count % tile.vectors == 0
            else T.min(vectors.count - first, tile.vectors)
        )
        runs, (height, width) = (self.columns + tile.rows - 1) // tile.rows, plan.window.output_size
        with loop(0, self.rows) as row, loop(0, runs) as run:
            down, across = row * plan.window.strides[0], run * tile.rows * plan.window.strides[1]
            origin = (down * plan.reach(1, plan.width) + across) * plan.pitch + group * plan.words
            coming = (starts[0] + tile.vectors * (plan.k_size + 1)) * plan.lanes
            coming += T.min(row * runs + run, plan.tiles - 1) * plan.k_size * plan.fetched
            pixel = T.bind(
                (self.image * height + self.top + row) * width + self.left + run * tile.rows
            )
            sums = self._sums(T.bind(origin), starts, T.bind(coming))
            spilled = Spilled(
                sums,
                lambda pixel, vector: (pixel * tile.vectors + vector) * plan.lanes,
                lambda vector: group * vectors.channels + vectors.start(first + vector),
                pixel,
                T.min(self.columns - run * tile.rows, tile.rows),
                tile.rows,
                count,
            )

            def finished(writer: KernelWriter, fused: FusedOp, value: Any, *at: Any) -> Any:
                if plan.dot.dtype != "bfloat16":
                    value = vectors.cast(viewed(value, "int32"), "float32")
                value = epilogue(writer, fused, value, *at)
                stores_bfloat16 = all(x.dtype == "bfloat16" for x in fused.results)
                return plan.dot.to_bfloat16(value) if stores_bfloat16 else value

            finish_tile(self.writer, self.fused, vectors, spilled, finished)

    def _sums(self, origin: Any, starts: list[Any], coming: Any) -> Any:
        plan, window, wide = self.plan, self.plan.window, Vectors(1, self.plan.lanes)
        sums, step = Sums(plan.tile, wide), window.strides[1] * plan.pitch

        def weights(at: Any) -> Any:
            return tirx.BufferLoad(self.weights, wide.span(at * plan.lanes))

        if plan.dot.depth == 4:
            totals = [T.bind(weights(x + plan.k_size) * wide.splat(-self.padding)) for x in starts]
            sums.fill(lambda _, vector: viewed(totals[vector], "float32"))
        else:
            sums.fill()
        # With no gaps between a row's taps, they are one run of words.
        is_run = plan.pitch == plan.words and window.dilations[1] == 1
        taps, length = (
            (1, window.kernel[1] * plan.words) if is_run else (window.kernel[1], plan.words)
        )
        unit = length if plan.dot.unrolls else 1
        with loop(0, window.kernel[0]) as i, loop(0, taps) as j, sums.each_k(length, unit) as k:
            pixel = i * window.dilations[0] * plan.reach(1, plan.width) + j * window.dilations[1]
            at, done = T.bind(origin + pixel * plan.pitch + k), T.bind((i * taps + j) * length + k)
            if plan.panels * plan.k_size * plan.tile.vectors * plan.lanes > _BLOCK_WORDS:
                prefetch(self.weights, coming + done * plan.fetched)
            sums.add(
                lambda row: wide.splat(self.words[at + row * step]),
                [weights(start + done) for start in starts],
                multiply_add=plan.dot.multiply_add,
            )
        spilled = local(plan.tile.rows * plan.tile.vectors * plan.lanes)
        sums.store(spilled, lambda row, vector: (row * plan.tile.vectors + vector) * plan.lanes)
        return spilled
