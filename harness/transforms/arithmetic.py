"""Arithmetic on a model's values, as IEEE 754 and two's complement define it.

TVM's simplifier is made for indices. It takes `x * 0` and `x - x` for 0, `(x + c) - c` for `x` and
`!(x < y)` for `y <= x`, and it assumes a Select's condition inside both arms, though both are
evaluated. So each operand goes through `opaque`, which no rule sees through, until code generation.
"""

import math
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import IRModule

_OPAQUE = "harness_opaque"


def opaque(x: Any) -> Any:
    """`x`, as a call with side effects: it is never folded, cancelled or inlined at each use."""
    return tirx.call_extern(str(x.ty.dtype), _OPAQUE, x)


def remove_opaque_calls(module: IRModule) -> IRModule:
    extern = tvm.ir.Op.get("tirx.call_extern")

    def unwrapped(call: Any) -> Any:
        is_opaque = call.op.same_as(extern) and call.args[0].value == _OPAQUE
        # NarrowDataType may have narrowed an integer inside it.
        return call.args[1].astype(str(call.ty.dtype)) if is_opaque else call

    for name, function in module.functions_items():
        module[name] = tvm_ffi.structural_map(function, (tvm.ir.Call, unwrapped))
    return module


def is_float(x: Any) -> bool:
    return str(x.ty.dtype).startswith("float")


def maximum(a: Any, b: Any, on_gpu: bool) -> Any:
    """NaN if either is."""
    return _extreme(tirx.Max, "maximum", a, b, on_gpu)


def minimum(a: Any, b: Any, on_gpu: bool) -> Any:
    """NaN if either is."""
    return _extreme(tirx.Min, "minimum", a, b, on_gpu)


def identity(combine: Callable[..., Any], dtype: str) -> Any:
    """What a reduction by `maximum` or `minimum` starts from."""
    if dtype.startswith("float"):
        return tirx.const(-math.inf if combine is maximum else math.inf, dtype)
    return (tirx.min_value if combine is maximum else tirx.max_value)(dtype)


def _extreme(node: Callable[[Any, Any], Any], name: str, a: Any, b: Any, on_gpu: bool) -> Any:
    if not is_float(a):
        return node(a, b)
    if on_gpu:
        return tirx.call_pure_extern(str(a.ty.dtype), f"harness::{name}", a, b)
    # On a NaN, TVM's LLVM code gives the second operand, in one x86 instruction.
    if _is_number(b):
        a, b = b, a
    return node(a, b) if _is_number(a) else tirx.Select(tirx.isnan(b), b, node(b, a))


def _is_number(x: Any) -> bool:
    """Whether it is a constant other than NaN."""
    if isinstance(x, tvm.ir.Call) and x.op.name == "tirx.call_extern":
        return x.args[0].value == _OPAQUE and _is_number(x.args[1])
    if isinstance(x, tirx.Broadcast):
        return _is_number(x.value)
    return isinstance(x, tirx.FloatImm) and not math.isnan(x.value)


def softplus(x: Any, number: Callable[[float], Any]) -> Any:
    """Far below zero, 1 + exp(x) has no digits of exp(x) left, so a series takes over."""
    low, high = (-12, 40) if x.ty.dtype.bits == 64 else (-5, 20)
    power = tirx.exp(x)
    series = power * (number(1) - power * number(0.5))
    curve = tirx.Select(x < number(low), series, tirx.log(power + number(1)))
    return tirx.Select(x > number(high), x, curve)


def wrapping(node: Callable[..., Any], *operands: Any, on_gpu: bool) -> Any:
    """Integer arithmetic that wraps on overflow, which TVM leaves undefined."""
    dtype = operands[0].ty.dtype
    if on_gpu:
        # C++ wraps only unsigned types, and promotes the narrow ones to int.
        wide = f"uint{max(dtype.bits, 32)}"
    else:
        # LLVM is told that nothing overflows, so nothing must. It narrows the operation again.
        is_unsigned_product = node is tirx.Mul and str(dtype).startswith("uint")
        wide = f"{'uint' if is_unsigned_product else 'int'}{2 * dtype.bits}"
    wide += f"x{dtype.lanes}" * (dtype.lanes > 1)
    return opaque(node(*(opaque(x.astype(wide)) for x in operands))).astype(str(dtype))


def converted(x: Any, dtype: str) -> Any:
    """`x` in another element type. TVM's own rounding to bfloat16 makes zero of some NaNs."""
    lanes = x.ty.dtype.lanes

    def typed(name: str) -> str:
        return name if lanes == 1 else f"{name}x{lanes}"

    def number(value: int) -> Any:
        return tirx.const(value, "uint32").astype(typed("uint32"))

    if str(x.ty.dtype) == typed(dtype):
        return x
    if str(x.ty.dtype).startswith("bfloat16"):
        bits = tirx.reinterpret(typed("uint16"), x).astype(typed("uint32"))
        x = tirx.reinterpret(typed("float32"), bits << number(16))
    if dtype != "bfloat16":
        return x.astype(typed(dtype))
    bits = tirx.reinterpret(typed("uint32"), x := x.astype(typed("float32")))
    nearest = (bits + number(0x7FFF) + (bits >> number(16) & number(1))) >> number(16)
    rounded = tirx.Select(tirx.isnan(x), number(0x7FC0), nearest)
    return tirx.reinterpret(typed("bfloat16"), rounded.astype(typed("uint16")))
