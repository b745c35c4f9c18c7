"""Scatters. Each line applies its updates in order, so repeated indices give one answer.

Indices wrap around, so that no write leaves the tensor.
"""

import math
from functools import partial
from typing import Any

from tvm import relax, tirx
from tvm.script.ir_builder import tirx as T

from harness.support.relax.dataflow import Emitter
from harness.support.relax.exprs import Expr, shape_of
from harness.transforms.arithmetic import maximum, minimum
from harness.transforms.layout import Layout
from harness.transforms.scans import call_kernel, each_line
from harness.transforms.tir import KernelWriter, when


def scatter(emitter: Emitter, call: Expr, on_gpu: bool) -> Expr:
    (x, indices, updates), shape = call.args, shape_of(call)
    result, is_nd = relax.Var("scattered", call.ty), call.op.name == "relax.scatter_nd"
    depth = shape_of(indices)[-1]
    lines = (math.prod(shape[:depth]), math.prod(shape[depth:])) if is_nd else shape
    axis = 0 if is_nd else call.attrs.axis % len(shape)
    combine = {
        "add": tirx.Add,
        "mul": tirx.Mul,
        "max": partial(maximum, on_gpu=on_gpu),
        "min": partial(minimum, on_gpu=on_gpu),
    }.get(call.attrs.reduction)
    writer = KernelWriter("scatter", [x, indices, updates], [result])
    with writer.body(), each_line(lines, axis, on_gpu) as (outer, inner, stride):

        def place(position: Any) -> Any:
            return (outer * lines[axis] + position) * stride + inner

        def index(at: Any, size: int) -> Any:
            return tirx.floormod(writer[indices][at].astype("int64"), size).astype("int32")

        def update(position: Any, source: Any) -> None:
            at, value = T.bind(place(position)), writer[updates][source]
            T.buffer_store(
                writer[result], combine(writer[result][at], value) if combine else value, [at]
            )

        with T.serial(0, lines[axis]) as position:
            T.buffer_store(writer[result], writer[x][place(position)], [place(position)])
        if is_nd:
            with T.serial(0, math.prod(shape_of(indices)[:-1])) as row:
                at = [index(row * depth + n, shape[n]) for n in range(depth)]
                update(Layout.dense(shape[:depth]).index(*at), row * stride + inner)
        else:
            at = [place(0) // math.prod(shape[n + 1 :]) % size for n, size in enumerate(shape)]
            has_updates = tirx.all(
                *(a < size for a, size in zip(at, shape_of(indices), strict=True))
            )
            with when(has_updates), T.serial(0, shape_of(indices)[axis]) as row:
                source = Layout.dense(shape_of(indices)).index(*at[:axis], row, *at[axis + 1 :])
                update(index(source, shape[axis]), source)
    return call_kernel(emitter, writer, call)
