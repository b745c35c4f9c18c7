"""Rules for elementwise operators on floats, integers and booleans, and for control flow."""

import numpy as np
from onnx import TensorProto, helper

from benchmarks.random_graphs.builder import SAMPLES, Builder, Value, describe, require
from benchmarks.random_graphs.operands import (
    broadcast_shape,
    existing,
    partner,
    random_shape,
    rule,
    tensor,
)

_COMMON = "Relu Relu Sigmoid Tanh LeakyRelu HardSwish Gelu Erf Softplus Neg Abs".split()
_RARE = "Elu Selu Celu HardSigmoid Softsign Mish Exp Sin Cos Atan Asinh Sinh Cosh".split()
_INTEGERS = (np.int64, np.int64, np.int32, np.int32, np.int8, np.uint8, np.int16, np.uint32)


def activate(g: Builder, x: Value) -> Value:
    match g.pick(("common",) * 6 + ("rare", "rare", "silu", "clip", "prelu")):
        case "silu":
            return g.op("Mul", x, g.op("Sigmoid", x))
        case "clip":
            bounds = {"min": g.pick((0.0, -0.5, -1.0)), "max": g.pick((0.75, 1.0, 6.0))}
            return g.op("Clip", x, **g.pick((bounds, bounds, {"min": -0.25}, {"max": 0.5})))
        case "prelu":
            return g.op("PRelu", x, g.normal(broadcast_shape(g, x.shape), 0.5))
        case kind:
            op = g.pick(_COMMON if kind == "common" else _RARE)
    if op in ("LeakyRelu", "Elu", "Celu", "HardSigmoid") and g.chance(0.5):
        return g.op(op, x, alpha=g.pick((0.1, 0.3, 1.5)))
    if op == "Gelu" and g.chance(0.5):
        return g.op(op, x, approximate="tanh")
    return g.op(op, x)


def combine(g: Builder, x: Value) -> Value:
    op, y = g.pick("Add Add Add Sub Mul Mul Max Min".split()), partner(g, x)
    return g.op(op, *g.pick(((x, y), (y, x))))


@rule(14)
def activation(g: Builder) -> None:
    activate(g, tensor(g))


@rule(14)
def binary(g: Builder) -> None:
    combine(g, tensor(g))


@rule(1)
def variadic(g: Builder) -> None:
    x = tensor(g)
    g.op(g.pick(("Sum", "Mean", "Max", "Min")), x, *(partner(g, x) for _ in range(g.between(0, 3))))


@rule(1)
def special_constant(g: Builder) -> None:
    """The operands that tempt a simplifier."""
    x, op = tensor(g), g.pick(("Add", "Sub", "Mul", "Div", "Pow"))
    y = g.pick((0.0, 1.0, -1.0, 2.0, 3.0, 0.5, x))
    g.op(op, *((x, y) if op in ("Div", "Pow") or g.chance(0.5) else (y, x)))


@rule(3)
def positive_domain(g: Builder) -> None:
    x = tensor(g)
    positive = g.op("Add", g.op("Abs", x) if g.chance(0.5) else g.op("Mul", x, x), 1.25)
    match op := g.pick(("Sqrt", "Log", "Reciprocal", "Div", "Div", "Pow", "Acosh")):
        case "Div":
            g.op(op, partner(g, x), positive)
        case "Pow":
            g.op(op, positive, g.pick((0.5, -0.5, 1.5, partner(g, x))))
        case _:
            g.op(op, positive)


@rule(0.5)
def unit_domain(g: Builder) -> None:
    g.op(g.pick(("Asin", "Acos", "Atanh", "Tan")), g.op("Mul", g.op("Tanh", tensor(g)), 0.75))


@rule(1.5)
def discontinuous(g: Builder) -> None:
    x = tensor(g)
    match op := g.pick(("Floor", "Ceil", "Round", "Sign", "ThresholdedRelu", "Shrink", "Mod")):
        case "Shrink":
            g.op(op, x, lambd=0.75, bias=0.25)
        case "Mod":
            g.op(op, x, g.pick((1.5, -0.75)), fmod=1)
        case _:
            g.op(op, x)


@rule(0.7)
def reusing_chain(g: Builder) -> None:
    """Each value is read twice, so inlining them all would take exponential time."""
    x = tensor(g)
    for _ in range(g.pick((3, 6, 12, 20))):
        x = g.op(g.pick(("Add", "Max", "Min")), x, g.op(g.pick(("Sin", "Cos", "Tanh")), x))


@rule(0.5)
def in_float64(g: Builder) -> None:
    wide = g.op("Cast", tensor(g), to=TensorProto.DOUBLE)
    result = g.op(g.pick(("Add", "Mul", "Max")), wide, g.op(g.pick(("Tanh", "Neg", "Abs")), wide))
    g.op("Cast", result, to=TensorProto.FLOAT)


def _condition(g: Builder, x: Value) -> Value:
    op = g.pick(("Less", "Greater", "LessOrEqual", "GreaterOrEqual"))
    condition = g.op(op, x, partner(g, x))
    if g.chance(0.3):
        condition = g.op("Not", condition)
    others = existing(g, lambda y: y.dtype == bool and y.shape == condition.shape)
    if len(others) > 2 and g.chance(0.6):
        condition = g.op(g.pick(("And", "Or", "Xor")), condition, g.pick(others[:-1]))
    return condition


@rule(4)
def mask(g: Builder) -> None:
    x = tensor(g)
    if g.chance(0.3):
        condition = g.input(g.normal((SAMPLES, *broadcast_shape(g, x.shape))) > 0)
    else:
        condition = _condition(g, x)
    if g.chance(0.7):
        g.op("Where", condition, x, partner(g, x))
    else:
        g.op("Mul", x, g.op("Cast", condition, to=TensorProto.FLOAT))


def _integers(g: Builder, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """Small ones, or over the whole range of the type, where arithmetic wraps."""
    limits = np.iinfo(dtype)
    bound = g.pick((9, 100, 100, 40_000, limits.max))
    low, high = max(-bound, limits.min), min(bound, limits.max)
    return g.random.integers(low, high, shape, dtype, endpoint=True)


def integer(g: Builder) -> Value:
    found = existing(g, lambda x: x.dtype.kind in "iu")
    if found and g.chance(0.75):
        return g.pick((found[-1], g.pick(found)))
    if g.chance(0.4):
        scaled = g.op("Mul", tensor(g), g.pick((3.0, 20.0)))
        return g.op("Cast", scaled, to=g.pick((TensorProto.INT32, TensorProto.INT64)))
    shape = tensor(g).shape if g.chance(0.6) else random_shape(g, g.between(1, 3))
    return g.input(_integers(g, np.dtype(g.pick(_INTEGERS)), (SAMPLES, *shape)))


def _integer_step(g: Builder, x: Value) -> Value:
    shape = tuple(broadcast_shape(g, x.shape))
    op = g.pick(
        "Add Sub Mul Div Div Mod Mod Max Min Neg Abs Sign Clip Cast BitShift "
        "BitwiseAnd BitwiseOr BitwiseXor BitwiseNot".split()
    )
    if op in ("Neg", "Abs", "Sign", "BitwiseNot"):
        return g.op(op, x)
    if op == "Cast":
        return g.op(op, x, to=helper.np_dtype_to_tensor_dtype(np.dtype(g.pick(_INTEGERS))))
    if op == "Clip":
        return g.op(op, x, x.dtype.type(2), x.dtype.type(77))
    if op == "BitShift":
        amounts = g.random.integers(0, 8, shape, x.dtype)
        return g.op(op, x, amounts, direction=g.pick(("LEFT", "RIGHT")))
    data = _integers(g, x.dtype, (SAMPLES, *shape))
    if op in ("Div", "Mod"):
        data[data == 0] = 7
        attributes = {"fmod": g.between(0, 1)} if op == "Mod" else {}
        # ONNX Runtime takes an int64 fmod in float64.
        require(not attributes.get("fmod") or x.dtype != np.int64 or abs(x.runs).max() < 2**53)
        return g.op(op, x, g.input(data) if g.chance(0.5) else data[0], **attributes)
    shared = existing(g, lambda y: (y.dtype, y.shape) == (x.dtype, x.shape))
    return g.op(op, x, g.pick(shared) if g.chance(0.4) else data[0])


@rule(5)
def integer_arithmetic(g: Builder) -> None:
    x = integer(g)
    for _ in range(g.between(1, 3)):
        x = _integer_step(g, x)
    if g.chance(0.3):
        middle = np.sort(x.samples, axis=None)[x.size]
        x = g.op(g.pick(("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")), x, middle)
    if g.chance(0.6):
        with g.attempt():
            peak = max(np.abs(x.samples.astype(np.float64)).max(), 1)
            g.op("Mul", g.op("Cast", x, to=TensorProto.FLOAT), 2 / peak)


@rule(0.7)
def quantise(g: Builder) -> None:
    parameters = g.pick((0.0625, 0.04)), g.pick((np.int8(0), np.int8(-5), np.uint8(128)))
    g.op("DequantizeLinear", g.op("QuantizeLinear", tensor(g), *parameters), *parameters)


@rule(0.5)
def branch(g: Builder) -> None:
    """One sample takes each side."""
    x = tensor(g)
    mean = g.op("ReduceMean", x, keepdims=0)
    condition, bodies = g.op("Greater", mean, mean.samples.mean()), {}
    for side, op in (("then_branch", "Tanh"), ("else_branch", g.pick(("Neg", "Sin")))):
        name = f"{side}_{len(g.nodes)}"
        node = helper.make_node(op, [x.name], [name])
        bodies[side] = helper.make_graph([node], name, [], [describe(name, x)])
    g.ops("If", [condition], 1, [x], **bodies)


@rule(0.4)
def counted_loop(g: Builder) -> None:
    x = tensor(g)
    index, going, still, state, bent, result = (f"loop_{len(g.nodes)}_{n}" for n in range(6))
    nodes = [
        helper.make_node("Identity", [going], [still]),
        helper.make_node("Sigmoid", [state], [bent]),
        helper.make_node("Sub", [x.name, bent], [result]),
    ]
    flags = [helper.make_tensor_value_info(name, TensorProto.BOOL, []) for name in (going, still)]
    counter = helper.make_tensor_value_info(index, TensorProto.INT64, [])
    inputs, outputs = [counter, flags[0], describe(state, x)], [flags[1], describe(result, x)]
    body = helper.make_graph(nodes, "body", inputs, outputs)
    g.ops("Loop", [g.between(1, 5), True, x], 1, [x], body=body)
