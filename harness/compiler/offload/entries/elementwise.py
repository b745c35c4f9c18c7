"""Operators that compute each element on its own."""

import math

import numpy as np

from harness.compiler.dataflow import Expr, array_of, dtype_of, is_constant, shape_of
from harness.compiler.offload.table import (
    ANY_TYPE,
    FLOATS,
    NUMBERS,
    number,
    offloads,
    short_name,
)
from harness.compiler.offload.writer import Writer, onnx_type, require

_ON_FLOATS = {
    name: name.capitalize()
    for name in "acos acosh asin asinh atan atanh ceil cos cosh erf exp floor log round sigmoid "
    "sin sinh sqrt tan tanh".split()
} | {"isnan": "IsNaN", "power": "Pow"}
_ON_NUMBERS = {
    "abs": "Abs",
    "divide": "Div",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "maximum": "Max",
    "multiply": "Mul",
    "negative": "Neg",
    "sign": "Sign",
    "subtract": "Sub",
}
_ON_BOOLEANS = {f"logical_{name}": name.capitalize() for name in ("and", "not", "or", "xor")}
_DIRECT = _ON_FLOATS | _ON_NUMBERS | _ON_BOOLEANS


@offloads(*_ON_FLOATS)
@offloads(*_ON_NUMBERS, types=NUMBERS)
@offloads(*_ON_BOOLEANS, types=frozenset({"bool"}))
def direct(graph: Writer, call: Expr) -> str:
    return graph.node(_DIRECT[call.op.name.removeprefix("relax.")], *call.args)


@offloads("equal", types=ANY_TYPE)
def equal(graph: Writer, call: Expr) -> str:
    if dtype_of(call.args[0]) == "bool":
        return graph.node("Not", graph.node("Xor", *call.args))
    return graph.node("Equal", *call.args)


@offloads("nn.relu", types=NUMBERS)
def relu(graph: Writer, call: Expr) -> str:
    (x,) = call.args
    return graph.node("Relu", x) if dtype_of(x) in FLOATS else graph.node("Max", x, number(0, x))


@offloads("where", types=frozenset({"bool"}))
def where(graph: Writer, call: Expr) -> str:
    condition, chosen, other = call.args
    if dtype_of(call) != "bool":
        return graph.node("Where", *call.args)
    otherwise = graph.node("And", graph.node("Not", condition), other)
    return graph.node("Or", graph.node("And", condition, chosen), otherwise)


@offloads("add", types=NUMBERS)
def add(graph: Writer, call: Expr) -> str:
    """A bias goes back into its convolution, where it is added before rounding to FP16."""
    x, bias = call.args
    layer = graph.private_producer(x)
    if layer and layer.op in ("Conv", "ConvTranspose") and len(layer.inputs) == 2:
        shape = shape_of(x)
        if is_constant(bias) and shape_of(bias) == (1, shape[1], *[1] * (len(shape) - 2)):
            layer.inputs.append(graph.name(array_of(bias).ravel()))
            return layer.outputs[0]
    return graph.node("Add", x, bias)


@offloads("minimum", types=NUMBERS)
def minimum(graph: Writer, call: Expr) -> str:
    """Two bounds make a Clip, which TensorRT fuses into the layer before it."""
    x, high = call.args
    floor = graph.private_producer(x)
    if floor and floor.op == "Max" and dtype_of(x) in FLOATS:
        bounds = graph.array(floor.inputs[1]), graph.array(graph.name(high))
        if all(bound is not None and bound.ndim == 0 for bound in bounds):
            floor.op = "Clip"
            floor.inputs.append(graph.name(high))
            return floor.outputs[0]
    return graph.node("Min", x, high)


@offloads("clip")
def clip(graph: Writer, call: Expr) -> str:
    x, *bounds = call.args
    require(all(hasattr(bound, "value") for bound in bounds), "its bounds are computed")
    return graph.node("Clip", x, *(number(bound.value, x) for bound in bounds))


@offloads("not_equal", types=NUMBERS)
def not_equal(graph: Writer, call: Expr) -> str:
    return graph.node("Not", graph.node("Equal", *call.args))


@offloads("mod", "floor_mod", types=NUMBERS - FLOATS)
def remainder(graph: Writer, call: Expr) -> str:
    """Spelled out, since TensorRT's parser reads Mod differently from release to release."""
    a, b = call.args
    truncated = graph.node("Sub", a, graph.node("Mul", graph.node("Div", a, b), b))
    if short_name(call) == "mod":
        return truncated
    signs = graph.node("Mul", graph.node("Sign", truncated), graph.node("Sign", b))
    wraps = graph.node("Less", signs, number(0, a))
    return graph.node("Where", wraps, graph.node("Add", truncated, b), truncated)


@offloads("astype", types=ANY_TYPE | {"uint8"}, only_moves=True)
def cast(graph: Writer, call: Expr) -> str:
    source, result = dtype_of(call.args[0]), dtype_of(call)
    require(result != "uint8", "TensorRT does not compute in uint8")
    x = call.args[0]
    if source == "uint8" and result not in FLOATS:  # TensorRT casts uint8 to floats only.
        x = graph.node("Cast", x, to=onnx_type("float32"))
    return graph.node("Cast", x, to=onnx_type(result))


@offloads("square", types=NUMBERS)
def square(graph: Writer, call: Expr) -> str:
    return graph.node("Mul", call.args[0], call.args[0])


@offloads("rsqrt")
def reciprocal_root(graph: Writer, call: Expr) -> str:
    return graph.node("Reciprocal", graph.node("Sqrt", call.args[0]))


@offloads("nn.leakyrelu")
def leaky_relu(graph: Writer, call: Expr) -> str:
    return graph.node("LeakyRelu", call.args[0], alpha=float(call.attrs.alpha))


@offloads("nn.prelu")
def prelu(graph: Writer, call: Expr) -> str:
    shape = np.ones(len(shape_of(call)), int)
    shape[call.attrs.axis] = -1
    return graph.node("PRelu", call.args[0], graph.reshape(call.args[1], shape.tolist()))


@offloads("nn.silu")
def silu(graph: Writer, call: Expr) -> str:
    return graph.node("Mul", call.args[0], graph.node("Sigmoid", call.args[0]))


@offloads("nn.softplus")
def softplus(graph: Writer, call: Expr) -> str:
    require(call.attrs.beta == 1, "its beta is not 1")
    return graph.node("Softplus", call.args[0])


@offloads("nn.gelu", "nn.gelu_tanh")
def gelu(graph: Writer, call: Expr) -> str:
    x = call.args[0]
    if short_name(call) == "gelu":
        curve = graph.node("Erf", graph.node("Div", x, number(math.sqrt(2), x)))
    else:
        cube = graph.node("Mul", graph.node("Mul", x, x), x)
        inner = graph.node("Add", x, graph.node("Mul", cube, number(0.044715, x)))
        curve = graph.node("Tanh", graph.node("Mul", inner, number(math.sqrt(2 / math.pi), x)))
    gate = graph.node("Mul", graph.node("Add", curve, number(1, x)), number(0.5, x))
    return graph.node("Mul", x, gate)
