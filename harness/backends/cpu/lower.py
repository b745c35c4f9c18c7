"""From Relax operators to scheduled CPU kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tvm.ir import IRModule
from tvm.script.ir_builder import tirx as T

from harness.backends.cpu.attention import attention_kernel
from harness.backends.cpu.describe import with_macs
from harness.backends.cpu.direct import direct_kernel
from harness.backends.cpu.functions import FORMULAS
from harness.backends.cpu.matmul import matmul_body
from harness.backends.cpu.narrow import narrow_body
from harness.backends.cpu.packed import packed_body
from harness.backends.cpu.resize import resize_planes
from harness.backends.cpu.rows import rows_kernel
from harness.backends.cpu.sliding import copy_kernel, window_kernel
from harness.backends.cpu.taps import by_taps
from harness.backends.cpu.target import Cpu
from harness.backends.cpu.winograd import winograd_body
from harness.ops.packed import Packed
from harness.support.relax.dataflow import rewrite_blocks
from harness.support.relax.exprs import Expr
from harness.transforms.canonicalise import canonicalise
from harness.transforms.fuse import fuse_ops
from harness.transforms.fused_op import Convolution, Copy, FusedOp, Kernel, Matmul, Normalise, Pool
from harness.transforms.generic import fuse_generic
from harness.transforms.groups import attention_chains
from harness.transforms.heads import distribute_heads
from harness.transforms.operators import replacing
from harness.transforms.schedule import Nest, schedule_kernels

_WORTH_THREADS, _STRIP, _RUN = 8192, 16, 64


def lower_for_cpu(module: IRModule, cpu: Cpu, packed: Mapping[Expr, Packed]) -> IRModule:
    module = rewrite_blocks(module, partial(resize_planes, cpu=cpu))
    module = rewrite_blocks(module, replacing({"nn.conv2d": by_taps}))
    module = fuse_ops(
        distribute_heads(canonicalise(module)), partial(_kernel, cpu=cpu), attention_chains, packed
    )
    return schedule_kernels(
        fuse_generic(module, False, _launch_hand_written), _schedule, FORMULAS, stores_gathered=True
    )


def _kernel(fused_ops: Sequence[FusedOp], cpu: Cpu) -> Kernel:
    kernel = (
        attention_kernel(fused_ops, cpu) if fused_ops[1:] else _single_kernel(fused_ops[0], cpu)
    )
    return replace(kernel, function=with_macs(kernel.function, fused_ops))


def _single_kernel(fused: FusedOp, cpu: Cpu) -> Kernel:
    anchor = fused.anchor
    if isinstance(anchor, Normalise):
        return rows_kernel(fused, cpu)
    if isinstance(anchor, Copy):
        return copy_kernel(fused, cpu)
    if isinstance(anchor, Pool) or (isinstance(anchor, Convolution) and anchor.is_depthwise):
        return window_kernel(fused, cpu)
    if body := winograd_body(fused, cpu):
        return body.kernel(fused)
    if fused.source.is_narrow:
        return narrow_body(fused, cpu).kernel(fused)
    if isinstance(anchor, Matmul) and anchor.packed:
        return packed_body(fused, anchor.packed, cpu).kernel(fused)
    # Copying the windows pays where whole vectors move, and each serves several vectors of results.
    if isinstance(anchor, Convolution) and (
        anchor.groups > 1 or anchor.x.shape[3] < max(cpu.lanes, 8) or fused.shape[1] < 3 * cpu.lanes
    ):
        return direct_kernel(fused, cpu)
    return matmul_body(fused, cpu).kernel(fused)


def _launch_hand_written(name: str, dtype: str, tasks: Any, arguments: list[Any]) -> None:
    with T.parallel(0, tasks) as task:
        T.evaluate(T.call_extern("void", f"harness_{name}_{dtype}", *arguments, task))


def _schedule(nest: Nest) -> None:
    """Threads take the outer loops, and LLVM vectorises the one that walks adjacent elements."""
    schedule, outer, inner = nest.schedule, list(nest.spatial), list[Any]()
    is_large = nest.extent(*nest.spatial, *nest.reduced) >= _WORTH_THREADS
    adjacent = nest.adjacent
    if not nest.any_of(adjacent, nest.reduced):
        while len(outer) > 1 and nest.extent(*inner) == 1:
            inner.insert(0, outer.pop())
        if nest.extent(*inner) > 8 * _STRIP and adjacent and not nest.any_of(adjacent, inner):
            # A transpose. The lines that a strip reads stay in the cache for the next rows.
            strips, strip = schedule.split(schedule.fuse(*inner), [None, _STRIP])
            outer, inner = [strips, *outer], [strip]
        elif not inner or (nest.extent(*outer) == 1 and is_large):
            whole = schedule.fuse(*outer, *inner)
            outer, inner = ([part] for part in schedule.split(whole, [None, _RUN]))
    schedule.reorder(*outer, *nest.reduced, *inner)
    rows = schedule.fuse(*outer)
    if is_large:
        schedule.parallel(rows)
    if nest.reduced:
        schedule.decompose_reduction(nest.block, nest.reduced[0])
