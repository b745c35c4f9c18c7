"""The steps of scheduling a generic kernel that are the same on every target."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import relax, s_tir, tirx
from tvm.ir import IRModule

from harness.compiler.dataflow import (
    Binding,
    Emitter,
    Expr,
    op_name,
    rewrite_blocks,
    tensor_types,
    tidy,
)
from harness.compiler.lowering.tir import SCHEDULED


@dataclass(frozen=True)
class Nest:
    """The loops around one block, in their order. There is at least one spatial loop."""

    schedule: Any
    block: Any
    spatial: list[Any]
    reduced: list[Any]
    reduces_innermost: bool

    def extent(self, *loops: Any) -> int:
        return math.prod(int(self.schedule.get(loop).extent) for loop in loops)


def schedule_kernels(module: IRModule, schedule_nest: Callable[[Nest], None]) -> IRModule:
    """Inline what can be, and give each remaining block a loop nest of its own."""
    for name, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc) and SCHEDULED not in function.attrs:
            module[name] = _scheduled(function, schedule_nest).with_attr(SCHEDULED, True)
    return _lift_scratch_buffers(module)


def _scheduled(function: Any, schedule_nest: Callable[[Nest], None]) -> Any:
    if not isinstance(function.body, s_tir.SBlockRealize):
        return function
    schedule = s_tir.Schedule(function)
    blocks = schedule.get_child_blocks(schedule.get_sblock("root"))
    for block in [block for block in blocks if not _inlined(schedule, block)]:
        kinds = [variable.iter_type for variable in schedule.get(block).iter_vars]
        loops = list(schedule.get_loops(block))
        if not loops and not isinstance(schedule.get(block).body, tirx.BufferStore):
            continue  # It brings its own loops.
        by_kind = list(zip(loops, kinds, strict=False))
        reduced = [loop for loop, kind in by_kind if kind == tirx.IterVar.CommReduce]
        spatial = [loop for loop, kind in by_kind if kind != tirx.IterVar.CommReduce]
        spatial = spatial or [schedule.add_unit_loop(loops[0] if loops else block)]
        innermost = bool(reduced) and _reduces_innermost(schedule.get(block))
        schedule_nest(Nest(schedule, block, spatial, reduced, innermost))
    return schedule.mod["main"]


def _inlined(schedule: Any, block: Any) -> bool:
    if schedule.get(block).init is not None or not schedule.get_consumers(block):
        return False
    try:
        schedule.compute_inline(block)
    except s_tir.ScheduleError:
        return False
    return True


def _reduces_innermost(block: Any) -> bool:
    """Whether the reduction walks through adjacent elements of the largest tensor that it reads."""
    reduced = {v.var for v in block.iter_vars if v.iter_type == tirx.IterVar.CommReduce}
    read = max(block.reads, key=lambda r: math.prod(map(int, r.source.shape)))
    long_axes = [r for r, size in zip(read.region, read.source.shape, strict=True) if int(size) > 1]
    return bool(long_axes) and not reduced.isdisjoint(
        tirx.analysis.undefined_vars(long_axes[-1].min)
    )


def _lift_scratch_buffers(module: IRModule) -> IRModule:
    """A kernel's own temporaries become extra outputs, so that they are planned with the rest."""
    scratch: dict[Any, tuple[Any, list[Any]]] = {}
    builder = relax.BlockBuilder(module)
    for name, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc) and isinstance(function.body, s_tir.SBlockRealize):
            root = function.body.block
            if lifted := [buffer for buffer in root.alloc_buffers if buffer.scope() == "global"]:
                kept = [buffer for buffer in root.alloc_buffers if buffer.scope() != "global"]
                block = s_tir.SBlock([], [], [], "root", root.body, alloc_buffers=kept)
                body = s_tir.SBlockRealize([], True, block)
                wider = tirx.PrimFunc([*function.params, *lifted], body, attrs=function.attrs)
                types = [relax.TensorType(list(b.shape), str(b.dtype)) for b in lifted]
                scratch[name] = builder.add_func(wider, name.name_hint), types

    def rewrite(bindings: list[Binding], read_later: set[Expr], emitter: Emitter) -> None:
        for binding in bindings:
            call = binding.value
            if op_name(call) != "relax.call_tir" or call.args[0] not in scratch:
                emitter.bindings.append(binding)
                continue
            types, (function, more) = tensor_types(call), scratch[call.args[0]]
            wider = emitter.emit(relax.call_tir(function, call.args[1], types + more))
            results = [relax.TupleGetItem(wider, index) for index in range(len(types))]
            emitter.bind(binding.var, relax.Tuple(results) if results[1:] else results[0])

    return tidy(rewrite_blocks(builder.get(), rewrite)) if scratch else module
