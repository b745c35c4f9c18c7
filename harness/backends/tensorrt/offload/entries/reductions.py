"""Reductions, softmax, norms, and the operators that rank."""

from typing import Any

from harness.backends.tensorrt.offload.table import offloads, short_name
from harness.backends.tensorrt.offload.writer import Writer, int64, onnx_type, require
from harness.ops.dtypes import NUMBERS
from harness.support.relax.exprs import Expr, dtype_of, ints, shape_of, tensor_types

_LARGEST_K = 3840


def _axes(call: Expr) -> list[int]:
    rank = len(shape_of(call.args[0]))
    axes = range(rank) if call.attrs.axis is None else ints(call.attrs.axis)
    require(axes, "it reduces no axis")
    return sorted(axis % rank for axis in axes)


def _along_axis(
    graph: Writer, call: Expr, op: str, *operands: Any, count: int = 1, **attributes: Any
) -> list[str]:
    """A vector goes as one row: with no GPU, TensorRT's parser fails to do that itself."""
    x, axis = call.args[0], int(call.attrs.axis)
    if len(shape_of(x)) > 1:
        return graph.node_with_outputs(op, [x, *operands], count, axis=axis, **attributes)
    row, shape = graph.reshape(x, (1, -1)), ints(tensor_types(call)[0].shape)
    results = graph.node_with_outputs(op, [row, *operands], count, axis=1, **attributes)
    return [graph.reshape(result, shape) for result in results]


@offloads("sum", "max", "min", "prod", types=NUMBERS)
@offloads("mean")
def reduce(graph: Writer, call: Expr) -> str:
    op, keepdims = f"Reduce{short_name(call).capitalize()}", int(call.attrs.keepdims)
    if op == "ReduceSum":
        return graph.node(op, call.args[0], int64(_axes(call)), keepdims=keepdims)
    return graph.node(op, call.args[0], axes=_axes(call), keepdims=keepdims)


@offloads("variance")
def variance(graph: Writer, call: Expr) -> str:
    x, axes = call.args[0], _axes(call)
    centred = graph.node("Sub", x, graph.node("ReduceMean", x, axes=axes))
    squares = graph.node("Mul", centred, centred)
    return graph.node("ReduceMean", squares, axes=axes, keepdims=int(call.attrs.keepdims))


@offloads("nn.softmax", "nn.log_softmax")
def softmax(graph: Writer, call: Expr) -> str:
    op = "Softmax" if short_name(call) == "softmax" else "LogSoftmax"
    return _along_axis(graph, call, op)[0]


def _normalised_axes(call: Expr) -> list[int]:
    require(call.attrs.center and call.attrs.scale, "it has no scale or no shift")
    return [axis % len(shape_of(call)) for axis in ints(call.attrs.axes)]


@offloads("nn.layer_norm")
def layer_norm(graph: Writer, call: Expr) -> str:
    axes = _normalised_axes(call)
    require(axes == list(range(axes[0], len(shape_of(call)))), "its axes are not the last")
    epsilon = float(call.attrs.epsilon)
    return graph.node("LayerNormalization", *call.args, axis=axes[0], epsilon=epsilon)


@offloads("nn.instance_norm")
def instance_norm(graph: Writer, call: Expr) -> str:
    is_plain = _normalised_axes(call) == list(range(2, len(shape_of(call))))
    require(is_plain and call.attrs.channel_axis == 1, "its channels are not first")
    return graph.node("InstanceNormalization", *call.args, epsilon=float(call.attrs.epsilon))


@offloads("nn.batch_norm")
def batch_norm(graph: Writer, call: Expr) -> list[str]:
    attrs = call.attrs
    require(not attrs.training, "it is in training mode")
    require(attrs.axis == 1 and attrs.center and attrs.scale, "it is not by channel, first")
    result = graph.node("BatchNormalization", *call.args, epsilon=float(attrs.epsilon))
    return [result, graph.name(call.args[3]), graph.name(call.args[4])]


@offloads("argmax", "argmin", types=NUMBERS)
def arg_extreme(graph: Writer, call: Expr) -> str:
    require(call.attrs.axis is not None, "it flattens its operand")
    require(dtype_of(call) == "int64", "its result is not int64")
    op = "ArgMax" if short_name(call) == "argmax" else "ArgMin"
    return _along_axis(graph, call, op, keepdims=int(call.attrs.keepdims))[0]


@offloads("topk", types=NUMBERS)
def top_k(graph: Writer, call: Expr) -> str | list[str]:
    attrs = call.attrs
    count = ints(tensor_types(call)[0].shape)[attrs.axis]
    require(count <= _LARGEST_K, f"TensorRT's TopK takes at most {_LARGEST_K}, not {count}")
    values, indices = _along_axis(
        graph, call, "TopK", int64([count]), count=2, largest=int(attrs.largest)
    )
    if attrs.ret_type == "values":
        return values
    if str(attrs.dtype) != "int64":
        indices = graph.node("Cast", indices, to=onnx_type(str(attrs.dtype)))
    return indices if attrs.ret_type == "indices" else [values, indices]


@offloads("cumsum", types=NUMBERS)
def cumulative_sum(graph: Writer, call: Expr) -> str:
    require(call.attrs.axis is not None, "it flattens its operand")
    require(dtype_of(call) == dtype_of(call.args[0]), "its result has another type")
    axis = int64(int(call.attrs.axis))
    return graph.node("CumSum", call.args[0], axis, exclusive=int(call.attrs.exclusive))
