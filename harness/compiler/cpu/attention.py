"""A product, a softmax and a product, on a block of queries whose scores never leave the cache."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm.script.ir_builder import tirx as T

from harness.compiler.cpu.product import (
    ENOUGH_TASKS,
    LINE,
    Block,
    Plan,
    Task,
    pitch_for,
    plan_product,
)
from harness.compiler.cpu.rows import normalise_row
from harness.compiler.cpu.scratch import is_stale, scratch, with_scratch
from harness.compiler.cpu.target import Cpu
from harness.compiler.lowering.layers import Kernel, Layer, Normalise, Product, View
from harness.compiler.lowering.layout import Layout, Run
from harness.compiler.lowering.tir import KernelWriter, loop, when

_SCORE_BYTES = 192 << 10
# Tiles of 2, 3, 4, 6 or 12 rows fill a block.
_ROW_UNIT = 12


def attention_kernel(layers: Sequence[Layer], cpu: Cpu) -> Kernel:
    scoring, softmax, mixing = layers
    assert isinstance(scoring.core, Product) and isinstance(mixing.core, Product)
    assert isinstance(softmax.core, Normalise)
    queries, keys, values = scoring.core.a, scoring.core.b, mixing.core.b
    (heads, rows, _), length = queries.shape, keys.shape[2]
    most = min(_SCORE_BYTES / (4 * length), rows / math.ceil(ENOUGH_TASKS / heads))
    height = min(rows, math.ceil(rows / math.ceil(rows / most) / _ROW_UNIT) * _ROW_UNIT)
    blocks, pitch = math.ceil(rows / height), pitch_for(length)
    plans = [
        plan_product(cpu, (heads, rows, *b.shape[1:]), stride, height)
        for b, stride in ((keys, queries.layout.stride(1)), (values, pitch))
    ]
    sizes = [
        max(plan.height * plan.tile_floats for plan in plans),
        *[height * pitch] * 2,
        *(math.ceil(p.vectors.count * p.vectors.lanes * p.depth / LINE) * LINE for p in plans),
    ]
    operands = [queries, keys, values, *scoring.step_views, *softmax.step_views]
    writer = KernelWriter.for_layers("attention", [mixing], *(view.base for view in operands))
    with writer.body(), T.parallel(0, heads * blocks) as number:
        head, top = T.bind(number // blocks), T.bind(T.min(number % blocks * height, rows - height))
        sums, scores, weights, *packed = map(scratch, sizes, itertools.accumulate([0, *sizes]))
        with when(blocks == 1 or is_stale(head)):
            for plan, view, buffer in zip(plans, (keys, values), packed, strict=True):
                _pack(writer, plan, view, head, buffer)

        def held(layer: Layer, buffer: Any) -> View:
            """The layer's whole result, placed so that the block's rows fall in the buffer."""
            writer.stand_in(base := layer.results[0].base, buffer)
            axes = (Run(heads * rows, pitch),), (Run(length, 1),)
            return View(base, Layout(axes, T.bind(-(head * rows + top) * pitch)))

        def multiply(plan: Plan, layer: Layer, a: View, b: Any) -> None:
            with loop(0, plan.panels) as panel:
                block = Block(head, panel, top, plan.height, top + height)
                Task(plan, layer, writer, (a, None, b), sums, block).write(cpu)

        raw, normalised = held(scoring, scores), held(softmax, weights)
        multiply(plans[0], replace(scoring, results=(raw,)), queries, packed[0])
        with loop(0, height) as row:
            layer = Layer(Normalise(raw, None), softmax.steps, (normalised,))
            normalise_row(writer, layer, cpu, T.bind(head * rows + top + row))
        by_head = normalised.layout.reshape((heads, rows, length))
        assert by_head is not None
        multiply(plans[1], mixing, View(normalised.base, by_head), packed[1])
    kernel = writer.kernel()
    return replace(kernel, function=with_scratch(kernel.function, sum(sizes)))


def _pack(writer: KernelWriter, plan: Plan, b: View, head: Any, packed: Any) -> None:
    """As weights are, in `tile.packed`."""
    vectors = plan.vectors
    with loop(0, plan.depth) as k, loop(0, vectors.count) as vector:
        value = vectors.read(writer, b, head, k, vectors.start(vector))
        T.buffer_store(packed, value, vectors.span((vector * plan.depth + k) * vectors.lanes))
