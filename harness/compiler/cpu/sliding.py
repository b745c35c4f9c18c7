"""Kernels that keep channels apart: depthwise convolution, pooling and copies."""

import math
from typing import Any

from tvm.script.ir_builder import tirx as T

from harness.compiler.cpu.target import Cpu
from harness.compiler.cpu.vectors import Vectors
from harness.compiler.dataflow import constant
from harness.compiler.lowering.layers import Convolution, Copy, Kernel, Layer, Pool, Window
from harness.compiler.lowering.tir import KernelWriter, loop

_MOST_VECTORS = 4


def copy_kernel(layer: Layer, cpu: Cpu) -> Kernel:
    assert isinstance(layer.core, Copy)
    x, (rows, channels) = layer.core.x, layer.shape
    vectors = Vectors.covering(channels, cpu.lanes)
    writer = KernelWriter.for_layers("copy", [layer], x.base)
    with writer.body(), T.parallel(0, rows) as row, loop(0, vectors.count) as vector:
        channel = vectors.start(vector)
        vectors.finish(writer, layer, vectors.read(writer, x, row, channel), row, channel)
    return writer.kernel()


def _taps_inside(window: Window, axis: int, step: Any, size: int) -> tuple[Any, Any]:
    origin, dilation = window.position(axis, step, 0), window.dilations[axis]
    first = T.max((dilation - 1 - origin) // dilation, 0)
    stop = T.min((size + dilation - 1 - origin) // dilation, window.kernel[axis])
    return T.bind(first), T.bind(T.max(first, stop))


def window_kernel(layer: Layer, cpu: Cpu) -> Kernel:
    core = layer.core
    assert isinstance(core, Convolution | Pool)
    x, window, (rows, channels) = core.x, core.window, layer.shape
    vectors = Vectors.covering(channels, cpu.lanes)
    panels = math.ceil(vectors.count / _MOST_VECTORS)
    count, lanes = math.ceil(vectors.count / panels), vectors.lanes
    weights = [constant(core.weights)] if isinstance(core, Convolution) else []
    is_max = isinstance(core, Pool) and core.is_max
    writer = KernelWriter.for_layers("depthwise" if weights else "pool", [layer], x.base, *weights)
    with writer.body(), T.parallel(0, rows) as row:
        height, width = window.steps
        image, step_y, step_x = row // (height * width), row // width % height, row % width
        top, bottom = _taps_inside(window, 0, step_y, x.shape[1])
        left, right = _taps_inside(window, 1, step_x, x.shape[2])
        with loop(0, panels) as panel:
            starts = [vectors.start(panel * count + n) for n in range(count)]
            totals = T.alloc_buffer((count * lanes,), "float32", scope="local")
            for slot in range(count):
                initial = vectors.splat(-math.inf if is_max else 0)
                T.buffer_store(totals, initial, vectors.span(slot * lanes))
            with loop(top, bottom) as tap_y, loop(left, right) as tap_x:
                at = image, window.position(0, step_y, tap_y), window.position(1, step_x, tap_x)
                for slot, start in enumerate(starts):
                    value = vectors.read(writer, x, *at, start)
                    total = vectors.load(totals, slot * lanes)
                    if weights:
                        tap = (tap_y * window.kernel[1] + tap_x) * channels
                        total = T.fma(value, vectors.load(writer[weights[0]], tap + start), total)
                    else:
                        total = T.max(total, value) if is_max else total + value
                    T.buffer_store(totals, total, vectors.span(slot * lanes))
            for slot, start in enumerate(starts):
                total = vectors.load(totals, slot * lanes)
                if isinstance(core, Pool) and not is_max:
                    inside = T.max((bottom - top) * (right - left), 1).astype("float32")
                    taps = math.prod(window.kernel) if core.counts_padding else inside
                    total = total / vectors.splat(taps)
                vectors.finish(writer, layer, total, row, start)
    return writer.kernel()
