"""3x3 convolutions by Winograd's F(4x4, 3x3), with a quarter of the multiplications.

A task transforms a block of 6x6 patches, multiplies them by one panel of the weights at each of the
36 positions, and transforms the sums back into 4x4 results. All of it stays in the core's cache.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from harness.backends.cpu.lookup import tabulated
from harness.backends.cpu.matmul import Body, matmul_body
from harness.backends.cpu.narrow import narrow_body
from harness.backends.cpu.scratch import is_stale, local, scratch
from harness.backends.cpu.target import Cpu
from harness.backends.cpu.tile import Sums, Tile, imbalance, packed, prefetch, tiles_for
from harness.backends.cpu.vectors import Vectors
from harness.backends.cpu.winograd_transforms import Floats, Integers, transforms_for
from harness.support.relax.exprs import constant
from harness.support.sizes import at_optimum, bounds, ceil_div, is_fixed
from harness.transforms.fused_op import Convolution, FusedOp
from harness.transforms.indices import index
from harness.transforms.tir import KernelWriter, loop, when

_SIDE, _RESULTS, _POSITIONS = 6, 4, 36
# Cycles to transform one vector of a patch, or to fetch a line of weights from beyond the cache.
_TRANSFORM_CYCLES, _CYCLES_A_LINE = 130, 12
_BLOCK_BYTES, _CACHED_WEIGHT_BYTES, _PADDING = 600 << 10, 400 << 10, 16
# So few wait for the weights, which are four times as large here.
_FEW_PIXELS = 32


@dataclass(frozen=True)
class _Plan:
    """A block is `height` tiles of patches. There are `typical` patches at the optimum.

    `inputs` counts words, each of `transforms.depth` channels.
    """

    anchor: Convolution
    transforms: Floats | Integers
    inputs: Vectors
    outputs: Vectors
    tile: Tile
    height: int
    typical: int = 0

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(ceil_div(size, _RESULTS) for size in self.anchor.window.output_size)

    @property
    def patches(self) -> Any:
        return self.anchor.x.shape[0] * math.prod(self.grid)

    @property
    def block(self) -> int:
        return self.height * self.tile.rows

    @property
    def blocks(self) -> Any:
        return ceil_div(self.patches, self.block)

    @property
    def panels(self) -> int:
        return math.ceil(self.outputs.count / self.tile.vectors)

    @property
    def patch_pitch(self) -> int:
        """Padded, as are the positions, so that they fall in different sets of the cache."""
        channels = self.inputs.channels
        return channels + _PADDING * (channels % 128 == 0)

    @property
    def pitches(self) -> tuple[int, int]:
        """From one position to the next, in the transformed patches and in the sums."""
        sizes = self.patch_pitch, self.tile.vectors * self.outputs.lanes
        patches, sums = (math.ceil(self.block * size / 32) * 32 + _PADDING for size in sizes)
        return patches, sums

    @property
    def floats(self) -> int:
        return _POSITIONS * sum(self.pitches)

    @property
    def cycles(self) -> float:
        k_size, patches = _POSITIONS * self.inputs.channels, self.typical
        tiles, blocks = math.ceil(patches / self.tile.rows), math.ceil(patches / self.block)
        products = tiles * self.panels * (k_size + 4 * _POSITIONS) * self.tile.cycles
        weights = 4 * k_size * self.outputs.channels
        fetches = weights / 64 * _CYCLES_A_LINE * (blocks if weights > _CACHED_WEIGHT_BYTES else 1)
        vectors = self.inputs.count + self.panels * self.tile.vectors
        spill = max(4 * self.floats / _BLOCK_BYTES, 1)
        transforms = patches * vectors * _TRANSFORM_CYCLES * spill
        return math.hypot(products, fetches) + transforms + 4 * self.floats / 64


def winograd_body(fused: FusedOp, cpu: Cpu) -> Body | None:
    """None where it does not apply, or does not pay."""
    anchor = fused.anchor
    if not isinstance(anchor, Convolution) or anchor.groups > 1 or anchor.x.layout.stride(3) != 1:
        return None
    window, (k_size, columns) = anchor.window, anchor.weights.shape[2:]
    if (window.kernel, window.strides, window.dilations) != ((3, 3), (1, 1), (1, 1)):
        return None
    if (transforms := transforms_for(anchor, cpu)) is None:
        return None
    inputs, outputs = (
        Vectors.covering(n, cpu.lanes) for n in (k_size // transforms.depth, columns)
    )
    patches = at_optimum(_Plan(anchor, transforms, inputs, outputs, Tile(1, 1), 1).patches)
    roomy = replace(cpu, registers=cpu.registers - transforms.dot.spare)
    plans = (
        _Plan(anchor, transforms, inputs, outputs, tile, height, patches)
        for tile in tiles_for(roomy, patches, outputs.count)
        for height in range(1, min(8, math.ceil(patches / tile.rows)) + 1)
    )
    plan = min(
        plans,
        key=lambda plan: plan.cycles * imbalance(math.ceil(patches / plan.block) * plan.panels),
    )
    direct = at_optimum(fused.shape[0]) * 9 * k_size * outputs.count / 2
    if plan.cycles > 0.9 * direct / transforms.direct_depth:
        return None
    weights = constant(packed(transforms.weights(anchor.weights), outputs))

    def write(writer: KernelWriter) -> None:
        with T.parallel(0, plan.blocks * plan.panels) as task:
            block, panel = T.bind(task // plan.panels), T.bind(task % plan.panels)
            memory, first = scratch(plan.floats), block * plan.block
            count = T.bind(T.min(plan.patches - first, plan.block))
            with when(plan.panels == 1 or is_stale(block)), loop(0, count) as patch:
                _transform_patch(plan, writer, memory, first, patch)
            _multiply(plan, writer[weights], memory, panel, count)
            epilogue = tabulated(writer, fused, outputs) if anchor.x.is_narrow else outputs.epilogue
            with loop(0, count) as patch:
                _finish_patch(plan, writer, fused, epilogue, memory, (first, patch), panel)

    dot, pixels = transforms.dot, fused.shape[0]
    name = "winograd" if isinstance(transforms, Floats) else f"winograd_{dot.dtype}"
    body = Body(name, (anchor.x.base, weights), plan.floats, write, dot.extension)
    if (
        is_fixed(pixels)
        or bounds(pixels)[0] > _FEW_PIXELS
        or 4 * anchor.weights.nbytes < _CACHED_WEIGHT_BYTES
    ):
        return body
    plain = narrow_body if anchor.x.is_narrow else matmul_body
    return body.unless(index(pixels) <= _FEW_PIXELS, plain(fused, cpu))


def _corner(plan: _Plan, patch: Any) -> list[Any]:
    down, across = plan.grid
    at = patch // (down * across), patch // across % down * _RESULTS, patch % across * _RESULTS
    return list(map(T.bind, at))


def _transform_patch(
    plan: _Plan, writer: KernelWriter, memory: Any, first: Any, patch: Any
) -> None:
    x, vectors, lanes = plan.anchor.x, plan.inputs, plan.inputs.lanes
    image, *corner = _corner(plan, first + patch)
    top, left = (at - before for at, before in zip(corner, plan.anchor.window.before, strict=True))
    lines = [T.bind(T.min(T.max(top + n, 0), x.shape[1] - 1)) for n in range(_SIDE)]
    halfway, transforms = local(_POSITIONS * lanes), plan.transforms
    with loop(0, vectors.count) as vector:
        channel = T.bind(vectors.start(vector))
        with loop(0, _SIDE) as column:
            at = T.bind(T.min(T.max(left + column, 0), x.shape[2] - 1))
            values = [
                T.bind(
                    tirx.Select(
                        T.And(line == top + n, at == left + column),
                        transforms.read(
                            writer, x, vectors, image, line, at, channel * transforms.depth
                        ),
                        vectors.splat(0),
                    )
                )
                for n, line in enumerate(lines)
            ]
            for row, value in enumerate(transforms.forward(values, vectors)):
                T.buffer_store(halfway, value, vectors.span((row * _SIDE + column) * lanes))
        with loop(0, _SIDE) as row:
            values = [
                T.bind(vectors.load(halfway, (row * _SIDE + n) * lanes)) for n in range(_SIDE)
            ]
            for n, value in enumerate(transforms.forward(values, vectors)):
                place = (row * _SIDE + n) * plan.pitches[0] + patch * plan.patch_pitch + channel
                T.buffer_store(memory, value, vectors.span(place))


def _sum_place(plan: _Plan, position: Any, patch: Any, vector: Any) -> Any:
    within = (patch * plan.tile.vectors + vector) * plan.outputs.lanes
    return _POSITIONS * plan.pitches[0] + position * plan.pitches[1] + within


def _multiply(plan: _Plan, weights: Any, memory: Any, panel: Any, count: Any) -> None:
    """A last tile may run past the block's patches."""
    tile, vectors, k_size = plan.tile, plan.outputs, plan.inputs.channels
    tiles = T.bind((count + tile.rows - 1) // tile.rows)
    if plan.patches % tile.rows != 0:
        # Stale values could be denormal, which is slow.
        with (
            loop(0, _POSITIONS) as position,
            loop(count * plan.patch_pitch, tiles * tile.rows * plan.patch_pitch) as at,
        ):
            T.buffer_store(memory, tirx.const(0, "float32"), [position * plan.pitches[0] + at])

    def start(vector: Any, position: Any) -> Any:
        column = T.min(panel * tile.vectors + vector, vectors.count - 1)
        return T.bind((column * _POSITIONS + position) * k_size * vectors.lanes)

    share, dot = math.ceil(tile.vectors / plan.height), plan.transforms.dot
    words = T.decl_buffer((plan.floats,), weights.dtype, data=memory.data)
    with loop(0, _POSITIONS) as position, loop(0, tiles) as number:
        sums, top = Sums(tile, vectors), number * tile.rows
        origin = T.bind(position * plan.pitches[0] + top * plan.patch_pitch)
        starts = [start(n, position) for n in range(tile.vectors)]
        # The block's tiles share out the fetching of the next position's weights.
        coming = [start((number * share + n) % tile.vectors, position + 1) for n in range(share)]
        sums.fill()
        with sums.each_k(k_size, k_size if dot.unrolls else 1) as k:
            for ahead in coming:
                prefetch(weights, ahead + k * vectors.lanes)
            prefetch(memory, origin + tile.rows * (plan.patch_pitch + k), is_near=True)
            sums.add(
                lambda row: vectors.splat(words[origin + k + row * plan.patch_pitch]),
                [tirx.BufferLoad(weights, vectors.span(at + k * vectors.lanes)) for at in starts],
                multiply_add=dot.multiply_add,
            )
        sums.store(memory, lambda row, vector: _sum_place(plan, position, top + row, vector))


def _finish_patch(
    plan: _Plan,
    writer: KernelWriter,
    fused: FusedOp,
    epilogue: Callable[..., Any],
    memory: Any,
    which: Sequence[Any],
    panel: Any,
) -> None:
    vectors, lanes, (height, width) = (
        plan.outputs,
        plan.outputs.lanes,
        plan.anchor.window.output_size,
    )
    image, top, left = _corner(plan, which[0] + which[1])
    halfway, results = (local(_RESULTS * size * lanes) for size in (_SIDE, _RESULTS))
    first = panel * plan.tile.vectors
    with loop(0, T.min(vectors.count - first, plan.tile.vectors)) as vector:
        with loop(0, _SIDE) as column:
            places = (_sum_place(plan, n * _SIDE + column, which[1], vector) for n in range(_SIDE))
            values = [T.bind(vectors.load(memory, place)) for place in places]
            for n, value in enumerate(plan.transforms.backward(values, vectors)):
                T.buffer_store(halfway, value, vectors.span((n * _SIDE + column) * lanes))
        with loop(0, _RESULTS) as row:
            values = [
                T.bind(vectors.load(halfway, (row * _SIDE + n) * lanes)) for n in range(_SIDE)
            ]
            for n, value in enumerate(plan.transforms.backward(values, vectors)):
                T.buffer_store(results, value, vectors.span((row * _RESULTS + n) * lanes))
        with loop(0, _RESULTS**2) as at:
            y, x = top + at // _RESULTS, left + at % _RESULTS
            with when(height % _RESULTS == width % _RESULTS == 0 or T.And(y < height, x < width)):
                value = plan.transforms.result(vectors.load(results, at * lanes), vectors)
                place = (image * height + y) * width + x, vectors.start(first + vector)
                vectors.store(writer, fused, epilogue(writer, fused, value, *place), *place)
