"""A guard against LLVM 22's loop vectoriser, which can read `x[base + i % 16]` as `x[base + i]`.

It does so for any power of two, since it models such a remainder as a counter that does not wrap.
An arithmetic fence hides where the value comes from, and emits no arithmetic.
"""

from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.ir import IRModule


def fence_remainders(module: IRModule) -> IRModule:
    for name, function in module.functions_items():
        module[name] = tvm_ffi.structural_map(function, (tirx.For, _in_scalar_loop))
    return module


def _in_scalar_loop(loop: Any) -> Any:
    """LLVM leaves a loop alone that has vectors already."""
    vector = tvm_ffi.structural_walk(loop, (tirx.Ramp, lambda _: tvm_ffi.VisitInterrupt()))
    return tvm_ffi.structural_map(loop, (tirx.FloorMod, _fenced)) if vector is None else loop


def _fenced(remainder: Any) -> Any:
    divisor, dtype = remainder.b, remainder.ty.dtype
    if not isinstance(divisor, tirx.IntImm) or divisor.value.bit_count() != 1 or dtype.bits < 32:
        return remainder
    as_float = tirx.reinterpret(f"float{dtype.bits}", remainder.a & (divisor - 1))
    hidden = tirx.call_llvm_pure_intrin(f"float{dtype.bits}", "llvm.arithmetic.fence", as_float)
    return tirx.reinterpret(str(dtype), hidden)
