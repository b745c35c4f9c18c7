"""exp, sigmoid, tanh and erf as plain arithmetic, which vectorises where libm's calls do not."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import IRModule

from harness.backends.cpu.target import Cpu

ROUNDER = 1.5 * 2**23  # Adding it leaves a float32's integer part in the low bits.
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375
_EXP_SERIES = [1 / math.factorial(power) for power in range(7)]
# A minimax fit of erf(x) / x as a quotient of polynomials in x^2, up to where erf rounds to 1.
_ERF_LIMIT = 3.9
_ERF_NUMERATOR = [1.1283791, 0.18966712, 0.052668124, 0.0037383593, 0.0002850626, 2.066472e-06]
_ERF_DENOMINATOR = [1, 0.5014209, 0.113819085, 0.014914304, 0.0011573795, 3.8270027e-05]
_LEAST_EXPONENT = -87
# A minimax fit of 2^x from 0 to 1, within 1e-7.
_EXP2_FRACTION = [1, 0.69315131, 0.24016445, 0.055799915, 0.0090170278, 0.0018671313]
_AVX512_LANES, _DOWN_QUIETLY, _CURRENT_ROUNDING = 16, 9, 4
_TANH_NEAR_ZERO = [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835]


class _Formula:
    """Names each intermediate once, since a TIR expression is a tree."""

    def __init__(self, lanes: int, statements: list[Any]) -> None:
        self.lanes, self.suffix = lanes, f"x{lanes}" if lanes > 1 else ""
        self.statements = statements

    def let(self, value: Any) -> Any:
        """In a buffer, which LLVM makes a register. TVM would inline a bound name at each use,
        and take for ever over a function of a function."""
        slot = tirx.decl_buffer((1,), str(value.ty.dtype), "part")
        self.statements += [tirx.AllocBuffer(slot), tirx.BufferStore(slot, value, [0])]
        return tirx.BufferLoad(slot, [0])

    def number(self, value: float, dtype: str = "float32") -> Any:
        scalar = tirx.const(value, dtype)
        return tirx.Broadcast(scalar, self.lanes) if self.lanes > 1 else scalar

    def fma(self, *operands: Any) -> Any:
        operands = tuple(self.number(x) if isinstance(x, int | float) else x for x in operands)
        return tirx.call_llvm_pure_intrin("float32" + self.suffix, "llvm.fmuladd", *operands)

    def abs(self, x: Any) -> Any:
        return tirx.call_llvm_pure_intrin("float32" + self.suffix, "llvm.fabs", x)

    def polynomial(self, x: Any, coefficients: Sequence[float]) -> Any:
        total = self.number(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = self.fma(total, x, coefficient)
        return total

    def clamped(self, x: Any, low: float, high: float) -> Any:
        """NaN passes through."""
        x = self.let(tirx.Select(x < self.number(low), self.number(low), x))
        return self.let(tirx.Select(x > self.number(high), self.number(high), x))

    def split_exp(self, x: Any) -> tuple[Any, Any]:
        """exp(x) as a value near 1, and the power of two to scale it by."""
        shifted = self.let(self.fma(x, 1 / math.log(2), ROUNDER))
        bits = tirx.reinterpret("int32" + self.suffix, shifted)
        power = bits - self.number(0x4B400000, "int32")
        whole = self.let(power.astype("float32" + self.suffix))
        rest = self.let(self.fma(whole, -_LN2_LOW, self.fma(whole, -_LN2_HIGH, x)))
        return self.polynomial(rest, _EXP_SERIES), power

    def power_of_two(self, power: Any) -> Any:
        bits = (power + self.number(127, "int32")) << self.number(23, "int32")
        return tirx.reinterpret("float32" + self.suffix, bits)

    def exp(self, x: Any) -> Any:
        """Scaling in two halves overflows and underflows where exp does."""
        value, power = self.split_exp(self.clamped(x, -105, 89))
        half = power >> self.number(1, "int32")
        return value * self.power_of_two(half) * self.power_of_two(power - half)

    def saturating_exp(self, x: Any) -> Any:
        """Zero below about -87.7 and infinite above about 88.4, which suits a sum with 1."""
        value, power = self.split_exp(self.clamped(x, -88, 88.7))
        return value * self.power_of_two(power)

    def sigmoid(self, x: Any) -> Any:
        one = self.number(1)
        return one / (one + self.saturating_exp(self.let(x * self.number(-1))))

    def tanh(self, x: Any) -> Any:
        """Near zero, a difference from 1 has no digits left."""
        one, two = self.number(1), self.number(2)
        far = one - two / (one + self.saturating_exp(self.let(x * two)))
        near = x * self.polynomial(self.let(x * x), _TANH_NEAR_ZERO)
        return tirx.Select(self.abs(x) < self.number(0.25), near, far)

    def erf(self, x: Any) -> Any:
        square, most = self.let(x * x), self.number(_ERF_LIMIT**2)
        square = self.let(tirx.Select(square > most, most, square))
        above, below = (self.polynomial(square, c) for c in (_ERF_NUMERATOR, _ERF_DENOMINATOR))
        return self.clamped(self.let(x * above / below), -1, 1)

    def softmax_exp(self, x: Any) -> Any:
        """For x <= 0. Zero in place of a denormal, which would cost a masked score 100 cycles."""
        least = self.number(_LEAST_EXPONENT)
        value, power = self.split_exp(self.let(tirx.Select(x < least, least, x)))
        return tirx.Select(x < least, self.number(0), value * self.power_of_two(power))


class _Avx512Formula(_Formula):
    """Two instructions split off and apply the power of two, and need no clamps.

    Rounding x / ln 2 costs as much accuracy as rounding x did, so `exp` itself does not use this.
    """

    def saturating_exp(self, x: Any) -> Any:
        power = self.let(x * self.number(1 / math.log(2)))
        fraction = self.let(self._instruction("reduce", power, _DOWN_QUIETLY))
        return self._instruction("scalef", self.polynomial(fraction, _EXP2_FRACTION), power)

    def softmax_exp(self, x: Any) -> Any:
        is_tiny = x < self.number(_LEAST_EXPONENT)
        return self.saturating_exp(tirx.Select(is_tiny, self.number(-math.inf), x))

    def _instruction(self, name: str, *operands: Any) -> Any:
        every_lane = self.number(0), tirx.const(0xFFFF, "uint16"), _CURRENT_ROUNDING
        return tirx.call_llvm_pure_intrin(
            "float32" + self.suffix, f"llvm.x86.avx512.mask.{name}.ps.512", *operands, *every_lane
        )


FORMULAS = {f"tirx.{name}": name for name in ("exp", "sigmoid", "tanh", "erf")}
_SOFTMAX_EXP = "harness_softmax_exp"
# TVM's formulas for these repeat the operand, so a chain of them would grow exponentially.
_FROM_LIBM = ("tirx.atanh", "tirx.tan", "tirx.tanh")


def softmax_exp(x: Any) -> Any:
    return tirx.call_pure_extern(str(x.ty.dtype), _SOFTMAX_EXP, x)


def use_own_functions(module: IRModule, cpu: Cpu) -> IRModule:
    expanded = partial(_expanded, cpu=cpu)
    callbacks = [((tirx.BufferStore, tirx.Bind), expanded), (tirx.SeqStmt, _flattened)]
    for name, function in module.functions_items():
        module[name] = tvm_ffi.structural_map(function, callbacks)
    return module


def _expanded(statement: Any, cpu: Cpu) -> Any:
    """Intermediates go before the statement: TVM's analyser fails on a Let within a Let."""
    before: list[Any] = []
    guards: list[Any] = []

    def replace(call: Any) -> Any:
        op = getattr(call.op, "name", "")
        if op.endswith(".if_then_else"):
            guards.append(call)
        is_softmax = op == "tirx.call_pure_extern" and call.args[0].value == _SOFTMAX_EXP
        name = "softmax_exp" if is_softmax else FORMULAS.get(op)
        if name is None or call.ty.dtype.bits != 32:
            return _from_libm(call)
        lanes = call.ty.dtype.lanes
        kind = _Avx512Formula if lanes == cpu.lanes == _AVX512_LANES else _Formula
        formula = kind(lanes, before)
        return getattr(formula, name)(formula.let(call.args[-1]))

    changed = tvm_ffi.structural_map(statement, (tvm.ir.Call, replace))
    if before and guards:  # A guarded operand may not be there to read.
        return tvm_ffi.structural_map(statement, (tvm.ir.Call, _from_libm))
    return tirx.SeqStmt([*before, changed]) if before else changed


def _from_libm(call: Any) -> Any:
    op = getattr(call.op, "name", "")
    if op not in _FROM_LIBM:
        return call
    name = op.removeprefix("tirx.") + ("f" if call.ty.dtype.bits == 32 else "")
    return tirx.call_pure_extern(str(call.ty.dtype), name, *call.args)


def _flattened(sequence: Any) -> Any:
    parts = (part.seq if isinstance(part, tirx.SeqStmt) else [part] for part in sequence.seq)
    return tirx.SeqStmt([statement for part in parts for statement in part])
