"""Which kernel computes a layer, and with what grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.compiler.cuda import direct_tiles
from harness.compiler.cuda.gpus import typical_gpu
from harness.compiler.cuda.problem import Problem, Tile
from harness.compiler.cuda.spelling import C_TYPES, Speller, number, slides, template, widest
from harness.compiler.dataflow import constant, is_constant
from harness.compiler.lowering.layers import (
    Convolution,
    Copy,
    Core,
    Layer,
    Normalise,
    Pool,
    Product,
    View,
    Window,
)
from harness.compiler.lowering.layout import Layout
from harness.compiler.lowering.tir import KernelWriter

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


def problem_of(layers: Sequence[Layer], capability: int) -> Problem | None:
    """None for layers that are no matrix product."""
    problem = _sizes(layers)
    if problem and problem.dtype == "float16" and (image := _as_image(layers[0].core)):
        direct = replace(problem, window=image[1])
        if direct_tiles.ranked_direct_tiles(direct, typical_gpu(capability)):
            return direct
    return problem


def _as_image(core: Core) -> tuple[View, Window] | None:
    """What constant weights slide over. With no window to speak of, that is one long row."""
    if isinstance(core, Convolution):
        x, window = core.x, core.window
        if (window.kernel, window.strides, window.steps) != ((1, 1), (1, 1), x.shape[1:3]):
            return x, window
    elif isinstance(core, Product) and is_constant(core.b.base) and core.a.shape[0] == 1:
        x = core.a
    else:
        return None
    rows = math.prod(x.shape[:-1])
    layout = x.layout.reshape((1, 1, rows, x.shape[-1]))
    assert layout is not None
    return View(x.base, layout), Window((1, 1), (1, 1), (1, 1), (0, 0), (1, rows))


def _sizes(layers: Sequence[Layer]) -> Problem | None:
    core, columns = layers[0].core, sum(layer.shape[1] for layer in layers)
    if isinstance(core, Product):
        slices, rows, depth = core.a.shape
        return Problem(core.a.dtype, slices, rows, columns, depth, 1)
    if isinstance(core, Convolution) and not core.is_depthwise:
        taps, dtype = math.prod(core.window.kernel), core.weights.dtype.name
        depth = taps * core.weights.shape[2]
        return Problem(dtype, core.groups, layers[0].shape[0], columns // core.groups, depth, taps)
    return None


def _dense(array: np.ndarray) -> View:
    return View(constant(array), Layout.dense(array.shape))


def _right_operand(layers: Sequence[Layer], problem: Problem) -> View:
    """Weights side by side, with zeros up to a whole number of 16-byte copies."""
    parts = []
    for core in (layer.core for layer in layers):
        if isinstance(core, Convolution):
            parts.append(core.weights.reshape(problem.depth, problem.slices, -1).transpose(1, 0, 2))
        elif isinstance(core, Product):
            if not is_constant(core.b.base) or problem.slices > 1:
                return core.b
            parts.append(core.b.elements())
    weights = np.concatenate(parts, axis=2)
    if problem.window:
        weights = weights.transpose(0, 2, 1).reshape(
            problem.slices, problem.columns * problem.taps, -1
        )
    return _dense(np.pad(weights, [(0, 0), (0, 0), (0, -weights.shape[2] % _VECTOR)]))


def product_launches(
    layers: Sequence[Layer], problem: Problem, tiles: Sequence[Tile]
) -> list[Launch]:
    """One for each tile, all on the same arguments."""
    core, b = layers[0].core, _right_operand(layers, problem)
    assert isinstance(core, Convolution | Product)
    name, a = ("conv", core.x) if isinstance(core, Convolution) else ("matmul", core.a)
    writer = KernelWriter.for_layers(name, layers, a.base, b.base)
    spell = Speller(writer.arguments)
    if problem.window:
        return _direct_launches(writer, layers, problem, b, tiles)
    if isinstance(core, Convolution):
        left = template("Patches", spell.view(a), *slides(core.window, a), a.shape[0], core.groups)
    else:
        left = template("Matrices", spell.view(a), problem.slices, problem.rows)
    right = template("Matrices", spell.view(b), problem.slices, problem.depth)
    outputs = template("Outputs", *map(spell.output, layers))
    is_planar = layers[0].results[0].layout.stride(0) == 1

    def launch(tile: Tile) -> Launch:
        width = widest(min(_VECTOR, tile.columns), problem.columns)
        operands = C_TYPES[problem.dtype], left, right, template("Tile", *tile.numbers)
        kernel = template("Gemm", *operands, outputs, width, is_planar)
        return Launch(writer, kernel, tile.blocks(problem), tile.threads, b)

    return list(map(launch, tiles))


def _direct_launches(
    writer: KernelWriter, layers: Sequence[Layer], problem: Problem, b: View, tiles: Sequence[Tile]
) -> list[Launch]:
    spell, image = Speller(writer.arguments), _as_image(layers[0].core)
    assert image is not None
    x, window = image
    weights = template("Matrices", spell.view(b), *b.shape[:2])
    operands = spell.view(x), *slides(window, x), x.shape[0], weights
    results = template("Outputs", *map(spell.started_output, layers))
    width = widest(_VECTOR, problem.columns)

    def launch(tile: Tile) -> Launch:
        size, shape = direct_tiles.shared_bytes(problem, tile), template("Tile", *tile.numbers)
        kernel = template("Direct", *operands, shape, results, width, size)
        return Launch(writer, kernel, tile.blocks(problem), tile.threads, b, size)

    return list(map(launch, tiles))


def plain_launch(layers: Sequence[Layer]) -> Launch:
    """For everything but products."""
    layer, (rows, channels) = layers[0], layers[0].shape
    core = layer.core
    assert not isinstance(core, Product)
    width = widest(16 // np.dtype(core.x.dtype).itemsize, channels)
    weights = [_dense(core.weights.reshape(-1, channels))] if isinstance(core, Convolution) else []
    name = "depthwise" if weights else type(core).__name__.lower()
    writer = KernelWriter.for_layers(name, layers, core.x.base, *(view.base for view in weights))
    spell = Speller(writer.arguments)
    source, outputs = spell.view(core.x), list(map(spell.output, layers))
    if isinstance(core, Normalise):
        team = min(_WARP, 2 ** math.ceil(math.log2(channels // width)))
        kind = core.epsilon is None, number(core.epsilon or 0)
        kernel = template("Normalise", source, *outputs, rows, width, team, *kind)
        return Launch(writer, kernel, math.ceil(rows * team / _THREADS), _THREADS)
    if isinstance(core, Copy):
        compute = template("Copy", source)
    elif isinstance(core, Convolution):
        compute = template(
            "Depthwise", source, *slides(core.window, core.x), spell.view(weights[0])
        )
    elif len(layers) > 1:
        return _pool_chain(writer, core, source, outputs, width)
    else:
        window = slides(core.window, core.x)
        compute = template("Pool", source, *window, core.is_max, core.counts_padding)
    kernel = template("PerElement", compute, *outputs, rows, width)
    blocks = math.ceil(rows * channels / width / _THREADS)
    return Launch(writer, kernel, blocks, _THREADS, weights[0] if weights else None)


def _pool_chain(
    writer: KernelWriter, core: Pool, source: str, outputs: list[str], width: int
) -> Launch:
    images, height, across, channels = core.x.shape
    while 2 * height * across * width * np.dtype(core.x.dtype).itemsize > _SHARED_BYTES:
        width //= 2
    kernel = template("PoolChain", source, *slides(core.window, core.x), width, *outputs)
    threads = min(512, math.ceil(height * across / _WARP) * _WARP)
    return Launch(writer, kernel, images * channels // width, threads)
