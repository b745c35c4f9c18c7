"""Which nodes of a float32 graph may compute in FP16, judged by what they do."""

import math
from collections.abc import Callable, Iterable
from functools import partial

import onnx_ir as ir

from harness.graph.edit import (
    constant_of,
    consumers,
    is_constant,
    operand,
    operands,
    producers,
    reachable,
    static_shape,
)

_PRODUCTS = frozenset({"Conv", "ConvTranspose", "MatMul", "Gemm"})
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Neg", "Abs"})
_ACTIVATIONS = frozenset(
    "Relu LeakyRelu PRelu Sigmoid Tanh HardSigmoid HardSwish Elu Selu Gelu Erf Mish Softplus "
    "Swish Clip Max Min Sum Where Exp".split()
)
_MOVES = frozenset(
    "Reshape Flatten Squeeze Unsqueeze Transpose Concat Split Slice Expand Tile Pad Gather "
    "GatherElements Identity DepthToSpace SpaceToDepth Resize Upsample MaxPool".split()
)
_FP16_OPS = _PRODUCTS | _ARITHMETIC | _ACTIVATIONS | _MOVES | {"AveragePool"}
_SOFTMAXES = frozenset({"Softmax", "LogSoftmax"})
_CHOICES = frozenset({"TopK", "ArgMax", "ArgMin", "NonMaxSuppression"})
_ROUNDINGS = frozenset({"Floor", "Ceil", "Round"})
_COORDINATE_OPERAND = {"GridSample": 1, "RoiAlign": 1}


def fp16_candidates(graph: ir.Graph) -> set[ir.Node]:
    """Softmax, norms, reductions and all unlisted operators are never candidates."""
    nodes = list(graph)
    expectations = {node for node in nodes if _is_expectation(node)}
    layers = {node for node in nodes if node.op_type in _PRODUCTS} - expectations
    sensitive = (
        expectations
        | _spelled_out_norms(nodes)
        | _decisions(nodes, layers)
        | _box_decoding(nodes, layers)
    )
    return {
        node
        for node in nodes
        if node.domain == ""
        and node.op_type in _FP16_OPS
        and node.outputs[0].dtype == ir.DataType.FLOAT
        and node not in sensitive
        and not _is_quantised(node)
        and not _moves_fp32_only(node, sensitive)
    }


def _is_move(node: ir.Node) -> bool:
    return node.op_type in _MOVES


def _is_quantised(node: ir.Node) -> bool:
    return any(source.op_type == "DequantizeLinear" for source in producers(node))


def _moves_fp32_only(node: ir.Node, sensitive: set[ir.Node]) -> bool:
    """Moving a tensor from one FP32 node to another must not round it on the way."""
    if not _is_move(node) or is_constant(node.inputs[0]):
        return False

    def ends(step: Callable[[ir.Node], list[ir.Node]]) -> Iterable[ir.Node]:
        path = {node} | reachable([node], step, _is_move)
        return (end for move in path for end in step(move) if end not in path)

    def is_fp32(end: ir.Node) -> bool:
        return end in sensitive or end.op_type not in _FP16_OPS

    return all(map(is_fp32, ends(producers))) and all(map(is_fp32, ends(consumers)))


def _is_expectation(node: ir.Node) -> bool:
    """A fixed weighting of a softmax into one number: a reduction written as a layer."""
    weight = constant_of(operand(node, 1)) if node.op_type in _PRODUCTS else None
    if weight is None or weight.squeeze().ndim > 1:
        return False
    path = {node} | reachable([node], producers, _is_move)
    return any(source.op_type in _SOFTMAXES for step in path for source in producers(step))


def _spelled_out_norms(nodes: list[ir.Node]) -> set[ir.Node]:
    """The squares that feed a reduction, and the arithmetic on the statistic that it gives."""
    found: set[ir.Node] = set()
    for reduction in (node for node in nodes if node.op_type.startswith("Reduce")):
        for source in filter(_is_square_or_exponential, producers(reduction)):
            found |= {source, *(node for node in producers(source) if node.op_type == "Sub")}
        statistic = reachable([reduction], consumers, partial(_refines, _size(reduction)))
        found |= statistic
        for node in (reduction, *statistic):
            found |= {user for user in consumers(node) if user.op_type in _ARITHMETIC}
    return found


def _refines(size: int | None, node: ir.Node) -> bool:
    return node.op_type in _ARITHMETIC | {"Clip", "Max"} and _size(node) == size


def _is_square_or_exponential(node: ir.Node) -> bool:
    return node.op_type in ("Pow", "Exp") or (node.op_type == "Mul" and len(set(node.inputs)) == 1)


def _size(node: ir.Node) -> int | None:
    shape = static_shape(node.outputs[0])
    return None if shape is None else math.prod(shape)


def _decisions(nodes: list[ir.Node], layers: set[ir.Node]) -> set[ir.Node]:
    """Whatever leads to a choice, an index or a coordinate, with the layer that scores a choice."""
    found: set[ir.Node] = set()
    for node in nodes:
        result = node.outputs[0].dtype
        to_index = node.op_type == "Cast" and result is not None and result.is_integer()
        if node.op_type in _CHOICES | _ROUNDINGS or to_index:
            path = {node}
        elif node.op_type in _COORDINATE_OPERAND:
            source = operands(node)[_COORDINATE_OPERAND[node.op_type]].producer()
            path = {source} - layers if source else set()
        else:
            continue
        # A norm ends the walk, which would otherwise follow a transformer's residual stream.
        path |= reachable(
            path, producers, lambda step: step not in layers and "Norm" not in step.op_type
        )
        found |= path
        if node.op_type in _CHOICES:
            found |= {gate for step in path for gate in producers(step) if gate in layers}
    return found


def _box_decoding(nodes: list[ir.Node], layers: set[ir.Node]) -> set[ir.Node]:
    """The part behind the last layers that applies a softmax or a grid of anchors or strides."""
    tail = reachable(layers, consumers) - layers - reachable(layers, producers)
    seeds = {node for node in nodes if node in tail and _decodes(node, layers)}
    later = seeds | reachable(seeds, consumers)
    return later | reachable(later, producers, lambda node: node in tail)


def _decodes(node: ir.Node, layers: set[ir.Node]) -> bool:
    if node.op_type in _SOFTMAXES:
        return True
    is_bias = node.op_type == "Add" and any(source in layers for source in producers(node))
    constants = [array for value in node.inputs if (array := constant_of(value)) is not None]
    return node.op_type in _ARITHMETIC and not is_bias and any(c.size > 1 for c in constants)
