"""From Relax operators to scheduled CPU kernels."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tvm.ir import IRModule

from harness.compiler.cpu.product import product_kernel
from harness.compiler.cpu.rows import rows_kernel
from harness.compiler.cpu.sliding import copy_kernel, window_kernel
from harness.compiler.cpu.target import Cpu
from harness.compiler.lowering.arrange import arrange
from harness.compiler.lowering.fuse import fuse_layers
from harness.compiler.lowering.generic import fuse_the_rest
from harness.compiler.lowering.layers import Convolution, Copy, Kernel, Layer, Normalise, Pool
from harness.compiler.lowering.schedule import Nest, schedule_kernels

_WORTH_THREADS = 8192


def lower_for_cpu(module: IRModule, cpu: Cpu) -> IRModule:
    module = fuse_layers(arrange(module), partial(_kernel, cpu=cpu), merges=False)
    return schedule_kernels(fuse_the_rest(module, on_gpu=False), _schedule)


def _kernel(layers: Sequence[Layer], cpu: Cpu) -> Kernel:
    (layer,) = layers
    core = layer.core
    if isinstance(core, Normalise):
        return rows_kernel(layer, cpu)
    if isinstance(core, Copy):
        return copy_kernel(layer, cpu)
    if isinstance(core, Pool) or (isinstance(core, Convolution) and core.is_depthwise):
        return window_kernel(layer, cpu)
    return product_kernel(layer, cpu)


def _schedule(nest: Nest) -> None:
    """Threads take the outer loops, and LLVM vectorises the one that walks adjacent elements."""
    schedule, outer, inner = nest.schedule, list(nest.spatial), list[Any]()
    is_large = nest.extent(*nest.spatial, *nest.reduced) >= _WORTH_THREADS
    if not nest.reduces_innermost:
        while len(outer) > 1 and nest.extent(*inner) == 1:
            inner.insert(0, outer.pop())
        if not inner or (nest.extent(*outer) == 1 and is_large):
            whole = schedule.fuse(*outer, *inner)
            outer, inner = ([part] for part in schedule.split(whole, [None, 64]))
    schedule.reorder(*outer, *nest.reduced, *inner)
    rows = schedule.fuse(*outer)
    if is_large:
        schedule.parallel(rows)
    if nest.reduced:
        schedule.decompose_reduction(nest.block, nest.reduced[0])
