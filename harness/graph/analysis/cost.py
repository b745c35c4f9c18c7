"""How much arithmetic a node does."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from harness.graph.edit import attribute, static_shape
from harness.options import Shape


def macs(node: ir.Node) -> int:
    """Multiply-accumulates of a convolution, product or recurrence on static shapes, or 0."""
    inputs, result = list(map(static_shape, node.inputs)), static_shape(node.outputs[0])
    return macs_of(node.op_type, inputs, result, attribute(node, "transA", 0))


def macs_of(
    op: str, inputs: Sequence[Shape | None], result: Shape | None, transposes_a: int
) -> int:
    data, weight, recurrence = (*inputs, None, None, None)[:3]
    if data is None or weight is None:
        return 0
    if op in ("LSTM", "GRU", "RNN"):
        return math.prod(data[:2]) * (math.prod(weight) + math.prod(recurrence or [0]))
    if result is None:
        return 0
    match op:
        case "Conv":
            return math.prod(result) * math.prod(weight[1:])
        case "ConvTranspose":
            return math.prod(data) * math.prod(weight[1:])
        case "MatMul":
            return math.prod(result) * data[-1]
        case "Gemm":
            return math.prod(result) * data[0 if transposes_a else 1]
    return 0


def flops(node: ir.Node) -> int:
    """Two for each multiply-accumulate, or else one for each element produced."""
    shapes = [shape for value in node.outputs if (shape := static_shape(value)) is not None]
    return 2 * macs(node) or sum(map(math.prod, shapes))
