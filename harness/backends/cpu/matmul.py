"""Matmuls, and convolutions as matmuls over copied windows (im2col).

A task is a block of rows by a panel of columns. The block's operand stays in L2 for every panel,
and a chunk of the panel's K stays in L1 for every tile. The next chunk is prefetched meanwhile.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from harness.backends.cpu.dots import EXTENSION
from harness.backends.cpu.finish import Spilled, finish_tile
from harness.backends.cpu.scratch import is_stale, scratch, with_scratch
from harness.backends.cpu.target import Cpu
from harness.backends.cpu.tile import LINE, Sums, Tile, packed, prefetch, tiles_for
from harness.backends.cpu.vectors import Vectors
from harness.support.relax.exprs import Expr, constant, is_constant
from harness.support.sizes import at_optimum, bounds, ceil_div, is_fixed, maximum
from harness.transforms.fused_op import Convolution, FusedOp, Kernel, Matmul, View
from harness.transforms.tir import KernelWriter, loop, when

_CHUNK_BYTES, _BLOCK_BYTES, _MOST_TILES = 12 << 10, 256 << 10, 24
ENOUGH_TASKS = 8


def pitch_for(floats: Any) -> Any:
    """An odd number of lines, so that rows fall in different sets of the cache."""
    return (ceil_div(floats, LINE) // 2 * 2 + 1) * LINE


@dataclass(frozen=True)
class Plan:
    """`batch` matmuls of `rows` each. The last tile overlaps the one before it."""

    batch: Any  # Each of these three is an int or a Size.
    rows: Any
    k_size: Any
    vectors: Vectors
    tile: Tile
    block_rows: int | None = None

    @cached_property
    def tiles(self) -> Any:
        return ceil_div(self.rows, self.tile.rows)

    @cached_property
    def panels(self) -> Any:
        return ceil_div(self.vectors.count, self.tile.vectors)

    @property
    def tile_rows(self) -> list[int]:
        """The tile's rows, and then those of the lower tiles that serve too few rows for it."""
        found = [self.tile.rows]
        least = 1 if self.block_rows and not is_fixed(self.rows) else max(bounds(self.rows)[0], 1)
        while found[-1] > least:
            found.append(found[-1] // 2)
        return found

    @cached_property
    def height(self) -> int:
        """The tiles of a block."""
        if self.block_rows:
            return math.ceil(self.block_rows / self.tile.rows)
        tiles, k_size, tasks = map(_typical, (self.tiles, self.k_size, self.batch * self.panels))
        most = min(_MOST_TILES, max(4, _BLOCK_BYTES // (4 * k_size * self.tile.rows)))
        height = math.ceil(tiles / math.ceil(max(tiles / most, ENOUGH_TASKS / tasks)))
        if is_fixed(self.rows):
            return height
        # A block must serve far more rows too.
        return most if tasks >= ENOUGH_TASKS else max(height, min(most, 8))

    @property
    def blocks(self) -> Any:
        return ceil_div(self.tiles, self.height)

    @property
    def chunk(self) -> int:
        most = _CHUNK_BYTES // (4 * self.tile.vectors * self.vectors.lanes)
        if not is_fixed(self.k_size):
            return most // LINE * LINE
        if self.height == 1 or self.k_size <= 2 * most:
            return self.k_size
        return math.ceil(self.k_size / math.ceil(self.k_size / most) / LINE) * LINE

    @cached_property
    def chunks(self) -> Any:
        """With no K at all, one chunk still gives the zeros."""
        return maximum(ceil_div(self.k_size, self.chunk), 1)

    @property
    def slots(self) -> int:
        """The tiles that a block keeps in scratch memory. Lower tiles come in twos."""
        return max(self.height, min(len(self.tile_rows), 2))

    @property
    def tile_floats(self) -> int:
        return math.ceil(self.tile.rows * self.tile.vectors * self.vectors.lanes / LINE) * LINE

    @property
    def window_pitch(self) -> int:
        return pitch_for(self.k_size)

    def cycles(self, stride: Any) -> float:
        sharing_a_set = self.tile.rows * math.gcd(stride if is_fixed(stride) else LINE, 1024) / 1024
        if self.block_rows or is_fixed(self.rows):
            tiles = self.height if self.block_rows else self.tiles
        else:  # A tile must serve more rows than a tiny optimum has.
            tiles = math.ceil(max(_typical(self.rows), LINE) / self.tile.rows)
        panels = self.panels if is_fixed(self.panels) else 1 / self.tile.vectors
        return float(tiles * panels * self.tile.cycles * max(1, sharing_a_set / 6))


def _typical(size: Any) -> int:
    return max(at_optimum(size), 1)


@dataclass(frozen=True)
class Block:
    """A task's part of the result: `tiles` from the row `top`, none of which passes `bottom`."""

    batch: Any
    panel: Any
    top: Any
    tiles: Any
    bottom: Any


def plan_matmul(
    cpu: Cpu, sizes: tuple[int, ...], stride: int, block_rows: int | None = None
) -> Plan:
    """`sizes` are the batch, rows, K and columns. The left operand's rows lie `stride` apart."""
    batch, rows, k_size, columns = sizes
    vectors = Vectors.covering(columns, cpu.lanes)
    tiles = tiles_for(cpu, block_rows or bounds(rows)[1], bounds(vectors.count)[1])
    plans = (Plan(batch, rows, k_size, vectors, tile, block_rows) for tile in tiles)
    return min(plans, key=lambda plan: plan.cycles(stride))


@dataclass(frozen=True)
class Body:
    """A kernel's code, the tensors that its anchor reads, and the scratch memory that it needs."""

    name: str
    inputs: tuple[Expr, ...]
    floats: int
    write: Callable[[KernelWriter], None]
    extension: str | None = None

    def kernel(self, fused: FusedOp) -> Kernel:
        writer = KernelWriter.for_fused_ops(self.name, [fused], *self.inputs)
        with writer.body():
            self.write(writer)
        kernel = writer.kernel()
        function = with_scratch(kernel.function, self.floats)
        return replace(kernel, function=function.with_attr(EXTENSION, self.extension or ""))

    def unless(self, condition: Any, other: "Body") -> "Body":
        def write(writer: KernelWriter) -> None:
            with T.If(condition):
                for branch, body in ((T.Then, other), (T.Else, self)):
                    with branch():
                        body.write(writer)

        inputs, floats = self.inputs + other.inputs, max(self.floats, other.floats)
        return Body(self.name, inputs, floats, write, self.extension or other.extension)


@contextmanager
def each_block(plan: Plan) -> Iterator[Block]:
    with T.parallel(0, plan.batch * plan.blocks * plan.panels) as number:
        panel, index = T.bind(number % plan.panels), T.bind(number // plan.panels)
        batch, index = (
            (0, index) if plan.batch == 1 else (index // plan.blocks, index % plan.blocks)
        )
        first = T.bind(index * plan.height)
        tiles = T.bind(T.min(plan.tiles - first, plan.height))
        yield Block(T.bind(batch), panel, first * plan.tile.rows, tiles, plan.rows)


def matmul_body(fused: FusedOp, cpu: Cpu) -> Body:
    anchor = fused.anchor
    if isinstance(anchor, Convolution):
        name, a, weights = "conv", anchor.x, anchor.weights.reshape(-1, fused.shape[1])
        sizes, stride, b = (1, fused.shape[0], len(weights)), LINE, None
    else:
        assert isinstance(anchor, Matmul)
        name, a, stride, (batch, rows, k_size) = (
            "matmul",
            anchor.a,
            anchor.a.layout.stride(1),
            anchor.a.shape,
        )
        sizes, b = (
            (batch, rows, k_size),
            None if is_constant(anchor.b.base) and batch == 1 else anchor.b,
        )
    plan = plan_matmul(cpu, (*sizes, fused.shape[1]), stride)
    if b is None:
        matrix = anchor.b.elements()[0] if isinstance(anchor, Matmul) else weights
        source = constant(packed(matrix, plan.vectors))
    else:
        source = b.base
    floats = plan.slots * plan.tile_floats
    if isinstance(anchor, Convolution):
        floats += plan.slots * plan.tile.rows * plan.window_pitch

    def write_tasks(writer: KernelWriter, plan: Plan) -> None:
        with each_block(plan) as block:
            Task(plan, fused, writer, (a, b, writer[source]), scratch(floats), block).write(cpu)

    def write(writer: KernelWriter) -> None:
        for vectors in plan.vectors.each_width():
            narrow = replace(plan, vectors=vectors, tile=Tile(1, 1))
            write_tasks(writer, plan if vectors == plan.vectors else narrow)

    return Body(name, (a.base, source), floats, write)


class Task:
    def __init__(
        self,
        plan: Plan,
        fused: FusedOp,
        writer: KernelWriter,
        operands: tuple[View, View | None, Any],
        memory: Any,
        block: Block,
    ) -> None:
        self.plan, self.fused, self.writer, self.memory = plan, fused, writer, memory
        self.a, self.b, self.weights = operands
        self.block, self.rows = block, plan.tile.rows
        if lower := plan.tile_rows[1:]:
            left, self.rows = T.bind(block.bottom - block.top), lower[-1]
            for rows in plan.tile_rows[-2::-1]:
                self.rows = tirx.Select(left >= rows, rows, self.rows)
            self.rows = T.bind(self.rows)
            tiles = tirx.Select(
                left >= plan.tile.rows, block.tiles, 1 + (left > self.rows).astype("int32")
            )
            self.block = replace(block, tiles=T.bind(tiles))

    def write(self, cpu: Cpu) -> None:
        plan, anchor = self.plan, self.fused.anchor
        if isinstance(anchor, Convolution):
            with when(plan.panels == 1 or is_stale(self.block.top)):
                self._copy_windows(anchor, cpu)
        with loop(0, plan.chunks) as chunk:
            self.multiply_chunk(chunk)

    def multiply_chunk(self, chunk: Any) -> None:
        plan = self.plan
        with loop(0, self.block.tiles) as index:
            height, top = self._tile(index)
            is_last = plan.chunks == 1 or chunk == plan.chunks - 1
            for rows in plan.tile_rows:
                with when(len(plan.tile_rows) == 1 or height == rows):
                    self._multiply(Tile(rows, plan.tile.vectors), chunk, index, top)
            with when(is_last):
                self._finish(index, top, height)

    def _tile(self, index: Any) -> tuple[Any, Any]:
        """Its rows and the first of them. The last is the lowest that covers what is left."""
        rows, top = self.rows, T.bind(self.block.top + index * self.rows)
        for lower in self.plan.tile_rows[1:]:
            rows = tirx.Select(self.block.bottom - top <= lower, T.min(self.rows, lower), rows)
        rows = T.bind(rows) if self.plan.tile_rows[1:] else rows
        return rows, T.bind(T.min(top, self.block.bottom - rows))

    def _window_place(self, index: Any, row: Any) -> Any:
        plan = self.plan
        return plan.slots * plan.tile_floats + (index * plan.tile.rows + row) * plan.window_pitch

    def _sum_place(self, index: Any, row: Any, vector: Any) -> Any:
        plan = self.plan
        within = (row * plan.tile.vectors + vector) * plan.vectors.lanes
        return (index * plan.tile_floats if plan.chunks != 1 else 0) + within

    def _copy_windows(self, anchor: Convolution, cpu: Cpu) -> None:
        x, window, channels = anchor.x, anchor.window, anchor.x.shape[3]
        (height, width), vectors = window.output_size, Vectors.covering(channels, cpu.lanes)
        with loop(0, self.block.tiles) as index, loop(0, (tile := self._tile(index))[0]) as row:
            pixel = T.bind(tile[1] + row)
            image, down, across = map(
                T.bind, (pixel // (height * width), pixel // width % height, pixel % width)
            )
            with loop(0, window.kernel[0]) as i, loop(0, window.kernel[1]) as j:
                at = T.bind(window.position(0, down, i)), T.bind(window.position(1, across, j))
                start = self._window_place(index, row) + (i * window.kernel[1] + j) * channels
                inside = tirx.all(at[0] >= 0, at[0] < x.shape[1], at[1] >= 0, at[1] < x.shape[2])
                with T.If(inside):
                    for branch, is_inside in ((T.Then, True), (T.Else, False)):
                        with branch(), loop(0, vectors.count) as vector:
                            channel = vectors.start(vector)
                            value = (
                                vectors.read(self.writer, x, image, *at, channel)
                                if is_inside
                                else vectors.splat(0)
                            )
                            T.buffer_store(self.memory, value, vectors.span(start + channel))

    def _column(self, panel: Any, vector: Any) -> Any:
        return T.min(panel * self.plan.tile.vectors + vector, self.plan.vectors.count - 1)

    def _weights_at(self, panel: Any, vector: Any, k_size: Any) -> Any:
        return T.bind(
            (self._column(panel, vector) * self.plan.k_size + k_size) * self.plan.vectors.lanes
        )

    def _multiply(self, tile: Tile, chunk: Any, index: Any, top: Any) -> None:
        plan, vectors = self.plan, self.plan.vectors
        start, sums = chunk * plan.chunk, Sums(tile, vectors)
        if isinstance(self.fused.anchor, Convolution):
            left, origin, pitch = self.memory, self._window_place(index, 0), plan.window_pitch
        else:
            left, pitch = self.writer[self.a.base], self.a.layout.stride(1)
            origin = self.a.layout.index(self.block.batch, top, 0)
        origin = T.bind(origin + start)
        sums.fill()
        if plan.chunks != 1:
            with when(chunk > 0):
                sums.fill(lambda row, n: vectors.load(self.memory, self._sum_place(index, row, n)))
        coming = [] if self.b else self._coming_weights(tile, chunk, index)
        starts = [
            T.bind(
                self.b.layout.index(
                    self.block.batch, start, vectors.start(self._column(self.block.panel, n))
                )
            )
            if self.b
            else self._weights_at(self.block.panel, n, start)
            for n in range(tile.vectors)
        ]
        step = self.b.layout.stride(1) if self.b else vectors.lanes
        length = (
            plan.chunk if plan.k_size % plan.chunk == 0 else T.min(plan.k_size - start, plan.chunk)
        )
        with self._each_k(sums, length, left, origin + tile.rows * pitch, pitch) as k:
            for ahead in coming:
                prefetch(self.weights, ahead + k * step)
            sums.add(
                lambda row: vectors.load(left, origin + k + row * pitch, stride=0),
                [vectors.load(self.weights, at + k * step) for at in starts],
            )
        sums.store(self.memory, lambda row, n: self._sum_place(index, row, n))

    @contextmanager
    def _each_k(
        self, sums: Sums, length: Any, left: Any, next_tile: Any, pitch: int
    ) -> Iterator[Any]:
        """With few panels, most tiles find their rows outside the cache, so they fetch ahead."""
        plan = self.plan
        is_wide = not is_fixed(plan.panels) or plan.panels > 2
        if is_wide or plan.k_size % LINE != 0 or isinstance(self.fused.anchor, Convolution):
            with sums.each_k(length, plan.k_size) as k:
                yield k
            return
        with loop(0, length // LINE) as line:
            with T.unroll(0, sums.tile.rows) as row:
                prefetch(left, next_tile + row * pitch + line * LINE, is_near=True)
            with sums.each_k(LINE, LINE) as k:
                yield line * LINE + k

    def _coming_weights(self, tile: Tile, chunk: Any, index: Any) -> list[Any]:
        """The block's tiles share out the fetching of the next chunk."""
        plan, count = self.plan, self.plan.tile.vectors
        if (
            plan.height == 1
            or plan.panels * plan.chunks == 1
            or not is_fixed(plan.panels, plan.chunks)
        ):
            return []
        panel = (self.block.panel + (chunk + 1) // plan.chunks) % plan.panels
        tiles = min(plan.height, _typical(plan.tiles))
        k_size, share = (chunk + 1) % plan.chunks * plan.chunk, math.ceil(count / tiles)
        share = share if tile == plan.tile else count
        return [self._weights_at(panel, (index * share + n) % count, k_size) for n in range(share)]

    def _finish(self, index: Any, top: Any, rows: Any) -> None:
        plan, vectors, panel = self.plan, self.plan.vectors, self.block.panel
        count = T.min(vectors.count - panel * plan.tile.vectors, plan.tile.vectors)
        tile = Spilled(
            self.memory,
            partial(self._sum_place, index),
            lambda vector: vectors.start(self._column(panel, vector)),
            self.block.batch * plan.rows + top,
            rows,
            plan.tile.rows,
            plan.tile.vectors if vectors.count % plan.tile.vectors == 0 else count,
        )
        finish_tile(self.writer, self.fused, vectors, tile)
