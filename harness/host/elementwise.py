"""Operators that compute each element on its own."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from harness.checks import Check
from harness.host.program import Call, computes


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


def truncated_quotient(a: Any, b: Any) -> Any:
    """Integer division as in C, except that the least integer divided by -1 wraps around."""
    with np.errstate(over="ignore"):
        return (a - np.fmod(a, b)) // b


_PLAIN: dict[str, Callable[..., Any]] = {
    name: getattr(np, name.lower())
    for name in "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Equal Exp Expm1 "
    "Floor Greater IsNaN Less Log Log1p Reciprocal Round Sign Sin Sinh Sqrt Tan Tanh Where".split()
} | {
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseNot": np.invert,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "CastLike": lambda x, like: x.astype(like.dtype),
    "Erf": _erf,
    "GreaterOrEqual": np.greater_equal,
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Identity": lambda x: x,
    "LessOrEqual": np.less_equal,
    "Max": lambda *xs: functools.reduce(np.maximum, xs),
    "Mean": lambda *xs: functools.reduce(np.add, xs) / len(xs),
    "Min": lambda *xs: functools.reduce(np.minimum, xs),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "PRelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "Pow": lambda x, y: np.power(x, y).astype(x.dtype),
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": _sigmoid,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Sub": np.subtract,
    "Sum": lambda *xs: functools.reduce(np.add, xs),
    "Xor": np.logical_xor,
}


@computes(*_PLAIN)
def plain(call: Call, *operands: Any) -> Any:
    return _PLAIN[call.op](*operands)


@computes("Cast")
def cast(call: Call, x: Any) -> Any:
    return x.astype(call.attr("dtype"))


@computes("IsInf")
def is_inf(call: Call, x: Any) -> Any:
    signs = [
        sign for sign, name in ((1, "positive"), (-1, "negative")) if call.attr(f"detect_{name}", 1)
    ]
    return np.isin(x, [sign * math.inf for sign in signs])


@computes("Div", "Mod")
def divide(call: Call, a: Any, b: Any) -> Any:
    is_integer = a.dtype.kind != "f"
    if is_integer and a.size:
        Check(call.node["name"], call.op, "divisor").require(b)
    if call.op == "Mod":
        return (np.fmod if call.attr("fmod") else np.mod)(a, b)
    return truncated_quotient(a, b) if is_integer else a / b


@computes("Clip")
def clip(call: Call, x: Any, low: Any = None, high: Any = None) -> Any:
    for name, bound, limit in (("min", low, np.maximum), ("max", high, np.minimum)):
        bound = call.attr(name) if bound is None else bound.reshape(())
        x = x if bound is None else limit(x, bound)
    return x


@computes("LeakyRelu")
def leaky_relu(call: Call, x: Any) -> Any:
    return np.where(x < 0, x * call.attr("alpha", 0.01), x)


@computes("Elu")
def elu(call: Call, x: Any) -> Any:
    return np.where(x < 0, np.expm1(x) * call.attr("alpha", 1.0), x)


@computes("HardSigmoid")
def hard_sigmoid(call: Call, x: Any) -> Any:
    return np.clip(x * call.attr("alpha", 0.2) + call.attr("beta", 0.5), 0, 1)


@computes("Gelu")
def gelu(call: Call, x: Any) -> Any:
    if call.attr("approximate") == "tanh":
        return x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x / 2 * (1 + _erf(x / math.sqrt(2)))
