"""Which kernel computes a fusion group, and with what grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.backends.cuda import direct_tiles
from harness.backends.cuda.emitter import TemplateEmitter, number, slides, template, widest
from harness.backends.cuda.gpus import Gpu
from harness.backends.cuda.problem import Problem, Tile
from harness.ops.dtypes import DTYPES, byte_size
from harness.ops.window import Window
from harness.support.relax.exprs import constant, is_constant
from harness.transforms.fused_op import (
    Anchor,
    Convolution,
    Copy,
    FusedOp,
    Matmul,
    Normalise,
    Pool,
    View,
)
from harness.transforms.layout import Layout
from harness.transforms.tir import KernelWriter

_THREADS, _WARP, _VECTOR, _SHARED_BYTES = 128, 32, 8, 48 << 10


@dataclass(frozen=True)
class Launch:
    """`kernel` is a C++ type whose `run` takes the writer's arguments."""

    writer: KernelWriter
    kernel: str
    blocks: int
    threads: int
    weights: View | None = None
    shared_bytes: int = 0


def problem_of(fused_ops: Sequence[FusedOp], gpu: Gpu) -> Problem | None:
    """None unless the anchor is a matmul or a convolution that is not depthwise."""
    problem = _sizes(fused_ops)
    if problem and problem.dtype == "float16" and (image := _as_image(fused_ops[0].anchor)):
        direct = replace(problem, window=image[1])
        if direct_tiles.ranked_direct_tiles(direct, gpu):
            return direct
    return problem


def _as_image(anchor: Anchor) -> tuple[View, Window] | None:
    """The input as an NHWC image, with its window, if the weights are constants.

    A matmul or a 1x1 convolution becomes an image of one row.
    """
    if isinstance(anchor, Convolution):
        x, window = anchor.x, anchor.window
        if (window.kernel, window.strides, window.output_size) != ((1, 1), (1, 1), x.shape[1:3]):
            return x, window
    elif isinstance(anchor, Matmul) and is_constant(anchor.b.base) and anchor.a.shape[0] == 1:
        x = anchor.a
    else:
        return None
    rows = math.prod(x.shape[:-1])
    layout = x.layout.reshape((1, 1, rows, x.shape[-1]))
    assert layout is not None
    return View(x.base, layout), Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0), (1, rows))


def _sizes(fused_ops: Sequence[FusedOp]) -> Problem | None:
    anchor, columns = fused_ops[0].anchor, sum(fused.shape[1] for fused in fused_ops)
    if isinstance(anchor, Matmul):
        slices, rows, k_size = anchor.a.shape
        return Problem(anchor.a.dtype, slices, rows, columns, k_size, 1)
    if isinstance(anchor, Convolution) and not anchor.is_depthwise:
        taps, dtype = math.prod(anchor.window.kernel), anchor.weights.dtype.name
        k_size = taps * anchor.weights.shape[2]
        return Problem(
            dtype, anchor.groups, fused_ops[0].shape[0], columns // anchor.groups, k_size, taps
        )
    return None


def _dense(array: np.ndarray) -> View:
    return View(constant(array), Layout.dense(array.shape))


def _right_operand(fused_ops: Sequence[FusedOp], problem: Problem) -> View:
    """Weights side by side, with zeros up to a whole number of 16-byte copies."""
    parts = []
    for anchor in (fused.anchor for fused in fused_ops):
        if isinstance(anchor, Convolution):
            parts.append(
                anchor.weights.reshape(problem.k_size, problem.slices, -1).transpose(1, 0, 2)
            )
        elif isinstance(anchor, Matmul):
            if not is_constant(anchor.b.base) or problem.slices > 1:
                return anchor.b
            parts.append(anchor.b.elements())
    weights = np.concatenate(parts, axis=2)
    if problem.window:
        weights = weights.transpose(0, 2, 1).reshape(
            problem.slices, problem.columns * problem.taps, -1
        )
    return _dense(np.pad(weights, [(0, 0), (0, 0), (0, -weights.shape[2] % _VECTOR)]))


def matmul_launches(
    fused_ops: Sequence[FusedOp], problem: Problem, tiles: Sequence[Tile]
) -> list[Launch]:
    """One for each tile, all on the same arguments."""
    anchor, b = fused_ops[0].anchor, _right_operand(fused_ops, problem)
    assert isinstance(anchor, Convolution | Matmul)
    name, a = ("conv", anchor.x) if isinstance(anchor, Convolution) else ("matmul", anchor.a)
    writer = KernelWriter.for_fused_ops(name, fused_ops, a.base, b.base)
    emit = TemplateEmitter(writer.arguments)
    if problem.window:
        return _direct_launches(writer, fused_ops, problem, b, tiles)
    if isinstance(anchor, Convolution):
        left = template(
            "Patches", emit.view(a), *slides(anchor.window, a), a.shape[0], anchor.groups
        )
    else:
        left = template("Matrices", emit.view(a), problem.slices, problem.rows)
    right = template("Matrices", emit.view(b), problem.slices, problem.k_size)
    outputs = template("Outputs", *map(emit.output, fused_ops))
    is_planar = fused_ops[0].results[0].layout.stride(0) == 1

    def launch(tile: Tile) -> Launch:
        width = widest(min(_VECTOR, tile.columns), problem.columns)
        operands = DTYPES[problem.dtype].cuda, left, right, template("Tile", *tile.numbers)
        kernel = template("Gemm", *operands, outputs, width, is_planar)
        return Launch(writer, kernel, tile.blocks(problem), tile.threads, b)

    return list(map(launch, tiles))


def _direct_launches(
    writer: KernelWriter,
    fused_ops: Sequence[FusedOp],
    problem: Problem,
    b: View,
    tiles: Sequence[Tile],
) -> list[Launch]:
    emit, image = TemplateEmitter(writer.arguments), _as_image(fused_ops[0].anchor)
    assert image is not None
    x, window = image
    weights = template("Matrices", emit.view(b), *b.shape[:2])
    operands = emit.view(x), *slides(window, x), x.shape[0], weights
    results = template("Outputs", *map(emit.started_output, fused_ops))
    width = widest(_VECTOR, problem.columns)

    def launch(tile: Tile) -> Launch:
        size, shape = direct_tiles.shared_bytes(problem, tile), template("Tile", *tile.numbers)
        kernel = template("Direct", *operands, shape, results, width, size)
        return Launch(writer, kernel, tile.blocks(problem), tile.threads, b, size)

    return list(map(launch, tiles))


def plain_launch(fused_ops: Sequence[FusedOp]) -> Launch:
    """For pools, copies, norms and depthwise convolutions."""
    fused, (rows, channels) = fused_ops[0], fused_ops[0].shape
    anchor = fused.anchor
    assert not isinstance(anchor, Matmul)
    width = widest(16 // byte_size(anchor.x.dtype), channels)
    weights = (
        [_dense(anchor.weights.reshape(-1, channels))] if isinstance(anchor, Convolution) else []
    )
    name = "depthwise" if weights else type(anchor).__name__.lower()
    writer = KernelWriter.for_fused_ops(
        name, fused_ops, anchor.x.base, *(view.base for view in weights)
    )
    emit = TemplateEmitter(writer.arguments)
    source, outputs = emit.view(anchor.x), list(map(emit.output, fused_ops))
    if isinstance(anchor, Normalise):
        lanes = min(_WARP, 2 ** math.ceil(math.log2(channels // width)))
        kind = anchor.epsilon is None, number(anchor.epsilon or 0)
        kernel = template("Normalise", source, *outputs, rows, width, lanes, *kind)
        return Launch(writer, kernel, math.ceil(rows * lanes / _THREADS), _THREADS)
    if isinstance(anchor, Copy):
        compute = template("Copy", source)
    elif isinstance(anchor, Convolution):
        compute = template(
            "Depthwise", source, *slides(anchor.window, anchor.x), emit.view(weights[0])
        )
    elif len(fused_ops) > 1:
        return _pool_chain(writer, anchor, source, outputs, width)
    else:
        window = slides(anchor.window, anchor.x)
        compute = template("Pool", source, *window, anchor.is_max, anchor.counts_padding)
    kernel = template("PerElement", compute, *outputs, rows, width)
    blocks = math.ceil(rows * channels / width / _THREADS)
    return Launch(writer, kernel, blocks, _THREADS, weights[0] if weights else None)


def _pool_chain(
    writer: KernelWriter, anchor: Pool, source: str, outputs: list[str], width: int
) -> Launch:
    images, height, across, channels = anchor.x.shape
    while 2 * height * across * width * byte_size(anchor.x.dtype) > _SHARED_BYTES:
        width //= 2
    kernel = template("PoolChain", source, *slides(anchor.window, anchor.x), width, *outputs)
    threads = min(512, math.ceil(height * across / _WARP) * _WARP)
    return Launch(writer, kernel, images * channels // width, threads)
