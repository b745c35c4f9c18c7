"""Kernels for the elementwise operators whose definitions in TVM lose a NaN or an overflow."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import te, tirx

from harness.compiler.dataflow import Expr, array_of, dtype_of, is_constant, op_name, shape_of
from harness.compiler.lowering.arithmetic import (
    is_float,
    maximum,
    minimum,
    opaque,
    softplus,
    wrapping,
)

_ARITHMETIC = {"add": tirx.Add, "subtract": tirx.Sub, "multiply": tirx.Mul}
_DIRECT: dict[str, Callable[..., Any]] = {
    "divide": tirx.Div,
    "equal": tirx.EQ,
    "floor_mod": tirx.FloorMod,
    "greater": tirx.GT,
    "greater_equal": tirx.GE,
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "logical_and": tirx.And,
    "logical_not": tirx.Not,
    "logical_or": tirx.Or,
    "mod": tirx.Mod,
    "where": tirx.Select,
}
_OTHERS = (
    "abs astype bitwise_not left_shift maximum minimum negative nn.leakyrelu nn.relu "
    "nn.softplus sign"
).split()


def elementwise_kernels(on_gpu: bool) -> dict[str, Callable[[Any, Expr], Expr]]:
    """For TVM's `LegalizeOps`."""
    names = (*_ARITHMETIC, *_DIRECT, *_OTHERS)
    return {f"relax.{name}": partial(_kernel, on_gpu=on_gpu) for name in names}


def _kernel(builder: Any, call: Expr, on_gpu: bool) -> Expr:
    op, arguments = str(op_name(call)).removeprefix("relax."), list(call.args)
    scalars = {
        n: tirx.const(array_of(x).item(), dtype_of(x))
        for n, x in enumerate(arguments)
        if is_constant(x) and not shape_of(x)
    }
    if len(scalars) == len(arguments):
        del scalars[0]  # A kernel takes at least one tensor.

    def compute(*tensors: Any) -> Any:
        def element(*at: Any) -> Any:
            loads = (_broadcast_load(tensor, at, call.ty.shape.values) for tensor in tensors)
            operands = [scalars[n] if n in scalars else next(loads) for n in range(len(arguments))]
            return _apply(op, call, on_gpu, *map(opaque, operands))

        return te.compute(call.ty.shape.values, element)

    tensors = [x for n, x in enumerate(arguments) if n not in scalars]
    # The prefix keeps kernels' names apart from libm's.
    return builder.call_te(compute, *tensors, primfunc_name_hint=f"tir_{op.removeprefix('nn.')}")


def _broadcast_load(tensor: Any, at: tuple[Any, ...], shape: Any) -> Any:
    first = len(at) - tensor.ndim
    axes = zip(at[first:], tensor.shape, list(shape)[first:], strict=True)
    return tensor(*(index if int(size) == int(whole) else 0 for index, size, whole in axes))


def _apply(op: str, call: Expr, on_gpu: bool, x: Any, *others: Any) -> Any:
    def number(value: float) -> Any:
        return opaque(tirx.const(value, str(x.ty.dtype)))

    def arithmetic(node: Callable[..., Any], *operands: Any) -> Any:
        if not is_float(x):
            return wrapping(node, *operands, on_gpu=on_gpu)
        if on_gpu and node is tirx.Mul:
            return tirx.call_pure_extern(str(x.ty.dtype), "harness::multiply", *operands)
        return node(*operands)

    if op in _ARITHMETIC:
        return arithmetic(_ARITHMETIC[op], x, *others)
    match op:
        case "astype":
            # The simplifier would take a narrowed integer to keep its sign.
            return opaque(x.astype(dtype_of(call)))
        case "maximum":
            return maximum(x, others[0], on_gpu)
        case "minimum":
            return minimum(x, others[0], on_gpu)
        case "nn.relu":
            return maximum(x, number(0), on_gpu)
        case "nn.leakyrelu":
            return tirx.Select(x < number(0), x * number(call.attrs.alpha), x)
        case "nn.softplus":
            # In FP16, exp(x) overflows from 11 on.
            wide = "float64" if dtype_of(call) == "float64" else "float32"
            return softplus(x.astype(wide), partial(tirx.const, dtype=wide)).astype(dtype_of(call))
        case "negative":
            return x * number(-1) if is_float(x) else arithmetic(tirx.Sub, number(0), x)
        case "abs" if is_float(x):
            return tirx.abs(x)
        case "abs":
            return tirx.Select(x < number(0), arithmetic(tirx.Sub, number(0), x), x)
        case "sign":
            # What is neither above nor below zero is its own sign: a zero, or NaN.
            is_unsigned = dtype_of(call).startswith("uint")
            not_positive = x if is_unsigned else tirx.Select(x < number(0), number(-1), x)
            return tirx.Select(x > number(0), number(1), not_positive)
        case "bitwise_not":
            return arithmetic(tirx.bitwise_not, x)
        case "left_shift":
            return arithmetic(tirx.shift_left, x, *others)
    return _DIRECT[op](x, *others)
