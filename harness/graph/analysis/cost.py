"""How much arithmetic a node does."""

import math

import onnx_ir as ir

from harness.graph.edit import attribute, operand, static_shape


def macs(node: ir.Node) -> int:
    """Multiply-accumulates of a convolution or matrix product with static shapes; otherwise 0."""
    data, weight = static_shape(operand(node, 0)), static_shape(operand(node, 1))
    result = static_shape(node.outputs[0])
    if data is None or weight is None or result is None:
        return 0
    match node.op_type:
        case "Conv":
            return math.prod(result) * math.prod(weight[1:])
        case "ConvTranspose":
            return math.prod(data) * math.prod(weight[1:])
        case "MatMul":
            return math.prod(result) * data[-1]
        case "Gemm":
            return math.prod(result) * data[0 if attribute(node, "transA", 0) else 1]
    return 0


def flops(node: ir.Node) -> int:
    """Two for each multiply-accumulate, or else one for each element produced."""
    shapes = [shape for value in node.outputs if (shape := static_shape(value)) is not None]
    return 2 * macs(node) or sum(map(math.prod, shapes))
