"""From Relax operators to scheduled CPU kernels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tvm.ir import IRModule

from harness.compiler.cpu.attention import attention_kernel
from harness.compiler.cpu.describe import with_products
from harness.compiler.cpu.direct import direct_kernel
from harness.compiler.cpu.product import product_kernel
from harness.compiler.cpu.resize import resize_planes
from harness.compiler.cpu.rows import rows_kernel
from harness.compiler.cpu.sliding import copy_kernel, window_kernel
from harness.compiler.cpu.taps import by_taps
from harness.compiler.cpu.target import Cpu
from harness.compiler.cpu.winograd import winograd_kernel
from harness.compiler.dataflow import rewrite_blocks
from harness.compiler.lowering.arrange import arrange
from harness.compiler.lowering.fuse import fuse_layers
from harness.compiler.lowering.generic import fuse_the_rest
from harness.compiler.lowering.layers import Convolution, Copy, Kernel, Layer, Normalise, Pool
from harness.compiler.lowering.merging import attention_chains
from harness.compiler.lowering.operators import replacing
from harness.compiler.lowering.schedule import Nest, schedule_kernels

_WORTH_THREADS, _STRIP, _RUN = 8192, 16, 64


def lower_for_cpu(module: IRModule, cpu: Cpu) -> IRModule:
    module = rewrite_blocks(module, partial(resize_planes, cpu=cpu))
    module = rewrite_blocks(module, replacing({"nn.conv2d": by_taps}))
    module = fuse_layers(arrange(module), partial(_kernel, cpu=cpu), attention_chains)
    return schedule_kernels(fuse_the_rest(module, on_gpu=False), _schedule)


def _kernel(layers: Sequence[Layer], cpu: Cpu) -> Kernel:
    kernel = attention_kernel(layers, cpu) if layers[1:] else _layer_kernel(layers[0], cpu)
    return replace(kernel, function=with_products(kernel.function, layers))


def _layer_kernel(layer: Layer, cpu: Cpu) -> Kernel:
    core = layer.core
    if isinstance(core, Normalise):
        return rows_kernel(layer, cpu)
    if isinstance(core, Copy):
        return copy_kernel(layer, cpu)
    if isinstance(core, Pool) or (isinstance(core, Convolution) and core.is_depthwise):
        return window_kernel(layer, cpu)
    if kernel := winograd_kernel(layer, cpu):
        return kernel
    # Copying the windows pays where whole vectors move, and each serves several vectors of results.
    if isinstance(core, Convolution) and (
        core.groups > 1 or core.x.shape[3] < max(cpu.lanes, 8) or layer.shape[1] < 3 * cpu.lanes
    ):
        return direct_kernel(layer, cpu)
    return product_kernel(layer, cpu)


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
