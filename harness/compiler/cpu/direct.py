"""Convolutions that read their windows where they lie: grouped ones, and those on few channels.

A tile lies within one output row, so its inputs are at fixed distances from one address.
"""

import itertools
import math
from typing import Any

from tvm.script.ir_builder import tirx as T

from harness.compiler.cpu.rowwise import each_kind_of_run
from harness.compiler.cpu.scratch import local
from harness.compiler.cpu.target import Cpu
from harness.compiler.cpu.tile import Sums, packed, tiles_for
from harness.compiler.cpu.vectors import Vectors
from harness.compiler.dataflow import constant
from harness.compiler.lowering.layers import Convolution, Kernel, Layer
from harness.compiler.lowering.tir import KernelWriter, loop, when


def direct_kernel(layer: Layer, cpu: Cpu) -> Kernel:
    core = layer.core
    assert isinstance(core, Convolution)
    x, window, (height, width) = core.x, core.window, core.window.steps
    vectors = Vectors.covering(layer.shape[1] // core.groups, cpu.lanes, core.groups)
    tile = min(
        tiles_for(cpu, width, vectors.count),
        key=lambda t: math.ceil(width / t.rows) * math.ceil(vectors.count / t.vectors) * t.cycles,
    )
    runs, per_group = math.ceil(width / tile.rows), math.ceil(vectors.count / tile.vectors)
    panels, depth, lanes = core.groups * per_group, core.weights.shape[2], vectors.lanes
    weights = constant(packed(core.weights.reshape(-1, layer.shape[1]), vectors, core.groups))
    writer = KernelWriter.for_layers("direct", [layer], x.base, weights)
    with writer.body(), T.parallel(0, x.shape[0] * height * runs * panels) as task:
        panel, run, line = map(
            T.bind, (task % panels, task // panels % runs, task // panels // runs)
        )
        group, first = panel // per_group, panel % per_group * tile.vectors
        columns = [
            T.min(first + n, vectors.count - 1) + group * vectors.count for n in range(tile.vectors)
        ]
        sums = Sums(tile, vectors)

        def multiply(i: Any, j: Any, channel: Any, pixels: range) -> None:
            at = window.position(0, line % height, i), window.position(1, run * tile.rows, j)
            origin = T.bind(x.layout.index(line // height, *at, group * depth + channel))
            step = window.strides[1] * x.layout.stride(2)
            k, length = (
                (i * window.kernel[1] + j) * depth + channel,
                math.prod(window.kernel) * depth,
            )
            sums.add(
                lambda pixel: vectors.load(writer[x.base], origin + pixel * step, stride=0),
                [vectors.load(writer[weights], (c * length + k) * lanes) for c in columns],
                pixels,
            )

        sums.fill()
        for taps in each_kind_of_run(window, x.shape[2], tile.rows, run):
            with loop(0, window.kernel[0]) as i:
                y = window.position(0, line % height, i)
                with when(T.And(y >= 0, y < x.shape[1])):
                    T.evaluate(0)  # Every tap may be padding.
                    for pixels, alike in itertools.groupby(range(len(taps)), taps.__getitem__):
                        if (across := list(alike)) and pixels:
                            with loop(across[0], across[-1] + 1) as j, loop(0, depth) as channel:
                                multiply(i, j, channel, pixels)
        spilled = local(tile.rows * tile.vectors * lanes)
        sums.store(spilled, lambda pixel, vector: (pixel * tile.vectors + vector) * lanes)
        start = run * tile.rows
        with loop(0, T.min(width - start, tile.rows)) as pixel, loop(0, tile.vectors) as vector:
            value = vectors.load(spilled, (pixel * tile.vectors + vector) * lanes)
            channel = group * vectors.channels + vectors.start(first + vector)
            vectors.finish(writer, layer, value, line * width + start + pixel, channel)
    return writer.kernel()
