"""Making integer products unsigned, so that ONNX Runtime computes them exactly.

On x86 without VNNI, it sums pairs of products with a signed factor in 16 bits, which saturate.
Adding 128 to an operand and to its zero point changes no value, and avoids those kernels.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from harness.ops.graph import all_nodes
from harness.ops.nodes import operand
from harness.ops.registry import op_of

_INT8, _UINT8 = ir.DataType.INT8, ir.DataType.UINT8
# The positions of each operand and its zero point. None stands for the result.
_PAIRS: dict[str, list[tuple[int | None, int]]] = {
    "MatMulInteger": [(0, 2), (1, 3)],
    "ConvInteger": [(0, 2), (1, 3)],
    "QLinearMatMul": [(0, 2), (3, 5), (None, 7)],
    "QLinearConv": [(0, 2), (3, 5), (None, 7)],
    "com.microsoft.QLinearConv": [(0, 2), (3, 5), (None, 7)],
    "com.microsoft.QGemm": [(0, 2), (3, 5), (None, 8)],
    "com.microsoft.QAttention": [(0, 6), (1, 7)],
    "com.microsoft.MatMulIntegerToFloat": [(0, 4), (1, 5)],
    "com.microsoft.DynamicQuantizeMatMul": [(1, 3)],
    "com.microsoft.DynamicQuantizeLSTM": [(1, 9), (2, 11)],
}


def may_saturate(node: object) -> bool:
    return op_of(node) in _PAIRS


def make_unsigned(model: ir.Model) -> None:
    for node in filter(may_saturate, list(all_nodes(model))):
        for position, zero in _PAIRS[op_of(node)]:
            pair = None if position is None else operand(node, position), operand(node, zero)
            if any(value is not None and value.dtype == _INT8 for value in pair):
                _shift_pair(node, position, zero)
    NameFixPass()(model)


def _shift_pair(node: ir.Node, position: int | None, zero: int) -> None:
    node.resize_inputs(max(len(node.inputs), zero + 1))
    for index in (zero,) if position is None else (position, zero):
        value = node.inputs[index]
        nodes = [_constant(np.uint8(128))] if value is None else _shifted(value, 128, _UINT8)
        node.prepend(nodes)
        node.replace_input_with(index, nodes[-1].outputs[0])
    if position is None:
        result = node.outputs[0]
        nodes = _shifted(unsigned := ir.Value(), -128, _INT8)
        signed = nodes[-1].outputs[0]
        node.append(nodes)
        result.replace_all_uses_with(signed, replace_graph_outputs=True)
        unsigned.replace_all_uses_with(result)
        signed.name, signed.type, signed.shape = result.name, result.type, result.shape
        result.name, result.type = f"{result.name} (unsigned)", ir.TensorType(_UINT8)


def _constant(value: np.generic) -> ir.Node:
    return ir.node("Constant", [], {"value": ir.tensor(np.asarray(value))})


def _shifted(value: ir.Value, by: int, dtype: ir.DataType) -> list[ir.Node]:
    wide, offset = ir.node("Cast", [value], {"to": ir.DataType.INT32}), _constant(np.int32(by))
    total = ir.node("Add", [*wide.outputs, *offset.outputs])
    return [wide, offset, total, ir.node("Cast", total.outputs, {"to": dtype})]
