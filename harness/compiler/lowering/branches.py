"""Memory for a GPU call whose independent branches run side by side.

TVM's planner reuses a buffer as soon as program order allows, which chains every kernel to the one
before it. Here a step takes a buffer over only if it waits for all of that buffer's users anyway.
Each step also tells the runtime which steps it waits for: the edges of the CUDA graph.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import relax
from tvm.ir import IRModule

from harness.artifact import FOLLOWS
from harness.compiler.dataflow import (
    Emitter,
    Expr,
    all_bindings,
    has_static_shape,
    ints,
    leaves,
    op_name,
    sequence,
    tensor_types,
    with_body,
)

_LAUNCHES = ("relax.call_tir", "relax.call_tir_inplace", "relax.call_dps_packed")


@dataclass(eq=False)
class _Buffer:
    """`users` has a bit for each step that touches it."""

    size: int
    users: int = 0
    is_result: bool = False
    storage: int = -1


@dataclass
class _Step:
    """`ancestors` has a bit for each step that ends before this one starts."""

    follows: list[int]
    ancestors: int
    fresh: list[_Buffer] = field(default_factory=list)


def is_straight(module: IRModule) -> bool:
    """Whether `main` is only launches on static shapes, and views of their results."""
    values = [binding.value for binding in all_bindings(module["main"].body)]
    return all(
        op_name(value) in (*_LAUNCHES, "relax.reshape")
        and all(map(has_static_shape, tensor_types(value)))
        for value in values
        if isinstance(value, relax.Call | relax.If)
    )


def plan_branches(module: IRModule) -> IRModule:
    main, builder = module["main"], relax.BlockBuilder(module)
    steps, emitter = _trace(main.body), Emitter(builder)
    storages = [
        emitter.emit(relax.op.memory.alloc_storage(relax.ShapeExpr([size]), 0, "global", "uint8"))
        for size in _assign_storage(steps)
    ]
    is_chain = all(step.follows == [n - 1] for n, step in enumerate(steps) if n)

    def announce(index: int, follows: list[int]) -> None:
        if not is_chain:
            emitter.emit(
                relax.Call(relax.ExternFunc(FOLLOWS), [relax.ShapeExpr([index, *follows])])
            )

    numbered = enumerate(steps)
    for binding in all_bindings(main.body):
        call = binding.value
        if op_name(call) not in _LAUNCHES:
            emitter.bindings.append(binding)
            continue
        (index, step), arguments = next(numbered), list(call.args[1].fields)
        spare, results = iter(step.fresh), []
        for tensor_type, position in zip(tensor_types(call), _in_place(call), strict=True):
            if position < 0:
                where = storages[next(spare).storage], 0, tensor_type.shape, str(tensor_type.dtype)
                arguments.append(emitter.emit(relax.op.memory.alloc_tensor(*where)))
            results.append(arguments[position])
        announce(index, step.follows)
        emitter.emit(relax.Call(call.args[0], arguments))
        is_tuple = isinstance(call.ty, relax.TupleType)
        emitter.bind(binding.var, relax.Tuple(results) if is_tuple else results[0])
    announce(len(steps), _reduced(set(range(len(steps))), steps))
    body = sequence([relax.BindingBlock(emitter.bindings)], main.body.body)
    builder.update_func(module.get_global_var("main"), with_body(main, body))
    return builder.get()


def _in_place(call: Expr) -> list[int]:
    """For each result, the argument that it overwrites, or -1."""
    is_in_place = op_name(call) == "relax.call_tir_inplace"
    return list(ints(call.attrs.inplace_indices)) if is_in_place else [-1] * len(tensor_types(call))


def _bytes(tensor_type: Any) -> int:
    return math.prod(ints(tensor_type.shape)) * np.dtype(str(tensor_type.dtype)).itemsize


def _reduced(sources: set[int], steps: list[_Step]) -> list[int]:
    """Without those that another of them already waits for."""
    implied = 0
    for source in sources:
        implied |= steps[source].ancestors
    return sorted(source for source in sources if not implied >> source & 1)


def _trace(body: Expr) -> list[_Step]:
    # For each variable, the buffer and the last writer of each tensor in it.
    held: dict[Expr, list[tuple[_Buffer, int]]] = {}
    steps: list[_Step] = []
    for binding in all_bindings(body):
        value, index = binding.value, len(steps)
        read = [entry for leaf in leaves(value) for entry in held.get(leaf, ())]
        if op_name(value) not in _LAUNCHES:
            is_part = isinstance(value, relax.TupleGetItem) and len(read) == len(
                value.tuple_value.ty.fields
            )
            held[binding.var] = [read[value.index]] if is_part else read
            continue
        step = _Step(_reduced({writer for _, writer in read}, steps), 0)
        for source in step.follows:
            step.ancestors |= steps[source].ancestors | 1 << source
        held[binding.var] = []
        for tensor_type, position in zip(tensor_types(value), _in_place(value), strict=True):
            if position < 0:
                step.fresh.append(_Buffer(_bytes(tensor_type)))
            buffer = step.fresh[-1] if position < 0 else held[value.args[1][position]][0][0]
            held[binding.var].append((buffer, index))
        for buffer, _ in (*read, *held[binding.var]):
            buffer.users |= 1 << index
        steps.append(step)
    for buffer, _ in (entry for leaf in leaves(body.body) for entry in held.get(leaf, ())):
        buffer.is_result = True
    return steps


def _assign_storage(steps: list[_Step]) -> list[int]:
    """Returns the size of each storage."""
    tenants: list[_Buffer] = []
    sizes: list[int] = []
    for step in steps:
        for buffer in step.fresh:
            free = [
                n
                for n, old in enumerate(tenants)
                if not (old.is_result or old.users & ~step.ancestors)
            ]
            if free:
                buffer.storage = min(free, key=lambda n: abs(sizes[n] - buffer.size))
            else:
                buffer.storage = len(sizes)
                tenants.append(buffer)
                sizes.append(0)
            tenants[buffer.storage] = buffer
            sizes[buffer.storage] = max(sizes[buffer.storage], buffer.size, 1)
    return sizes
