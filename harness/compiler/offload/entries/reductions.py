"""Reductions, softmax, norms, and the operators that rank."""

from harness.compiler.dataflow import Expr, dtype_of, ints, shape_of, tensor_types
from harness.compiler.offload.table import NUMBERS, offloads, short_name
from harness.compiler.offload.writer import Writer, int64, onnx_type, require

_LARGEST_K = 3840


def _axes(call: Expr) -> list[int]:
    rank = len(shape_of(call.args[0]))
    axes = range(rank) if call.attrs.axis is None else ints(call.attrs.axis)
    require(axes, "it reduces no axis")
    return sorted(axis % rank for axis in axes)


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
    return graph.node(op, call.args[0], axis=int(call.attrs.axis))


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
    settings = {"axis": int(call.attrs.axis), "keepdims": int(call.attrs.keepdims)}
    return graph.node(op, call.args[0], **settings)


@offloads("topk", types=NUMBERS)
def top_k(graph: Writer, call: Expr) -> str | list[str]:
    attrs = call.attrs
    count = ints(tensor_types(call)[0].shape)[attrs.axis]
    require(count <= _LARGEST_K, f"TensorRT's TopK takes at most {_LARGEST_K}, not {count}")
    values, indices = graph.node_with_outputs(
        "TopK", [call.args[0], int64([count])], 2, axis=int(attrs.axis), largest=int(attrs.largest)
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
