"""Matmul, softmax and matmul, on a block of queries whose scores never leave the cache."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm.script.ir_builder import tirx as T

from harness.backends.cpu.matmul import (
    ENOUGH_TASKS,
    LINE,
    Block,
    Plan,
    Task,
    pitch_for,
    plan_matmul,
)
from harness.backends.cpu.rows import normalise_row
from harness.backends.cpu.scratch import is_stale, scratch, with_scratch
from harness.backends.cpu.target import Cpu
from harness.transforms.fused_op import FusedOp, Kernel, Matmul, Normalise, View
from harness.transforms.layout import Layout, Run
from harness.transforms.tir import KernelWriter, loop, when

_SCORE_BYTES = 192 << 10
# Tiles of 2, 3, 4, 6 or 12 rows fill a block.
_ROW_UNIT = 12


def attention_kernel(fused_ops: Sequence[FusedOp], cpu: Cpu) -> Kernel:
    scoring, softmax, mixing = fused_ops
    assert isinstance(scoring.anchor, Matmul) and isinstance(mixing.anchor, Matmul)
    assert isinstance(softmax.anchor, Normalise)
    queries, keys, values = scoring.anchor.a, scoring.anchor.b, mixing.anchor.b
    (heads, rows, _), length = queries.shape, keys.shape[2]
    most = min(_SCORE_BYTES / (4 * length), rows / math.ceil(ENOUGH_TASKS / heads))
    height = min(rows, math.ceil(rows / math.ceil(rows / most) / _ROW_UNIT) * _ROW_UNIT)
    blocks, pitch = math.ceil(rows / height), pitch_for(length)
    plans = [
        plan_matmul(cpu, (heads, rows, *b.shape[1:]), stride, height)
        for b, stride in ((keys, queries.layout.stride(1)), (values, pitch))
    ]
    sizes = [
        max(plan.height * plan.tile_floats for plan in plans),
        *[height * pitch] * 2,
        *(math.ceil(p.vectors.count * p.vectors.lanes * p.k_size / LINE) * LINE for p in plans),
    ]
    operands = [queries, keys, values, *scoring.epilogue_views, *softmax.epilogue_views]
    writer = KernelWriter.for_fused_ops("attention", [mixing], *(view.base for view in operands))
    with writer.body(), T.parallel(0, heads * blocks) as number:
        head, top = T.bind(number // blocks), T.bind(T.min(number % blocks * height, rows - height))
        sums, scores, weights, *packed = map(scratch, sizes, itertools.accumulate([0, *sizes]))
        with when(blocks == 1 or is_stale(head)):
            for plan, view, buffer in zip(plans, (keys, values), packed, strict=True):
                _pack(writer, plan, view, head, buffer)

        def in_scratch(fused: FusedOp, buffer: Any) -> View:
            """The op's whole result, offset so that this block's rows fall in `buffer`."""
            writer.stand_in(base := fused.results[0].base, buffer)
            axes = (Run(heads * rows, pitch),), (Run(length, 1),)
            return View(base, Layout(axes, T.bind(-(head * rows + top) * pitch)))

        def multiply(plan: Plan, fused: FusedOp, a: View, b: Any) -> None:
            with loop(0, plan.panels) as panel:
                block = Block(head, panel, top, plan.height, top + height)
                Task(plan, fused, writer, (a, None, b), sums, block).write(cpu)

        raw, normalised = in_scratch(scoring, scores), in_scratch(softmax, weights)
        multiply(plans[0], replace(scoring, results=(raw,)), queries, packed[0])
        with loop(0, height) as row:
            fused = FusedOp(Normalise(raw, None), softmax.epilogue, (normalised,))
            normalise_row(writer, fused, cpu, T.bind(head * rows + top + row))
        by_head = normalised.layout.reshape((heads, rows, length))
        assert by_head is not None
        multiply(plans[1], mixing, View(normalised.base, by_head), packed[1])
    kernel = writer.kernel()
    return replace(kernel, function=with_scratch(kernel.function, sum(sizes)))


def _pack(writer: KernelWriter, plan: Plan, b: View, head: Any, packed: Any) -> None:
    """In the layout of `tile.packed`."""
    vectors = plan.vectors
    with loop(0, plan.k_size) as k, loop(0, vectors.count) as vector:
        value = vectors.read(writer, b, head, k, vectors.start(vector))
        T.buffer_store(packed, value, vectors.span((vector * plan.k_size + k) * vectors.lanes))
