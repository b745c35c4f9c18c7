"""From Relax operators to scheduled CUDA kernels."""

from typing import Any

import tvm
from tvm.ir import IRModule

from harness.compiler.cpu.target import baseline_cpu
from harness.compiler.lowering.channels_last import to_channels_last
from harness.compiler.lowering.generic import fuse_the_rest
from harness.compiler.lowering.schedule import Nest, schedule_kernels
from harness.compiler.lowering.transposed import lower_transposed_convolutions

_BLOCK, _WARP = 256, 32
# With this many results there are threads enough for each to reduce on its own.
_FILLS_A_GPU = 16384


def cuda_target(capability: int) -> Any:
    settings = {"kind": "cuda", "arch": f"sm_{capability}", "max_shared_memory_per_block": 49152}
    return tvm.target.Target(settings, host=baseline_cpu().target())


def lower_for_cuda(module: IRModule) -> IRModule:
    module = to_channels_last(lower_transposed_convolutions(module))
    return schedule_kernels(fuse_the_rest(module, on_gpu=True), _schedule)


def _schedule(nest: Nest) -> None:
    """A thread for each result; or, for a long sum that few results share, a warp or a block."""
    schedule = nest.schedule
    results, length = nest.extent(*nest.spatial), nest.extent(*nest.reduced)
    schedule.reorder(*nest.spatial, *nest.reduced)
    each = schedule.fuse(*nest.spatial)
    is_plain = len(schedule.get(nest.block).writes) == 1
    if is_plain and results < _FILLS_A_GPU and length >= (64 if nest.reduces_innermost else 4096):
        team = _BLOCK if length >= 4 * _BLOCK else _WARP
        _, member = schedule.split(schedule.fuse(*nest.reduced), [None, team])
        schedule.bind(each, "blockIdx.x")
        schedule.bind(member, "threadIdx.x")
        return
    block, thread = schedule.split(each, [None, min(_BLOCK, results)])
    schedule.bind(block, "blockIdx.x")
    schedule.bind(thread, "threadIdx.x")
    if nest.reduced:
        schedule.decompose_reduction(nest.block, nest.reduced[0])
