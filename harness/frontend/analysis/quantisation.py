"""Which Q/DQ nodes TensorRT takes, and how coarse a quantised model's outputs are."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from harness.ops.graph import inner_nodes, reads
from harness.ops.nodes import attribute, constant_of, is_constant, is_integer, operand, operands
from harness.ops.registry import Trait, has, op_of

QUANTISE, DEQUANTISE = "QuantizeLinear", "DequantizeLinear"


def _sides(node: ir.Node) -> tuple[ir.Value, ir.Value]:
    """The integers, and the floats."""
    ends = operands(node)[0], node.outputs[0]
    return ends if op_of(node) == DEQUANTISE else ends[::-1]


def is_asymmetric(node: ir.Node) -> bool:
    zero = constant_of(operand(node, 2))
    return _sides(node)[0].dtype == ir.DataType.UINT8 or (zero is not None and bool(zero.any()))


def is_symmetric(node: ir.Node) -> bool:
    """Between float32 and int8, around zero, with fixed scales for the tensor or for an axis."""
    (integers, floats), scale = _sides(node), constant_of(operand(node, 1))
    return (
        (integers.dtype, floats.dtype) == (ir.DataType.INT8, ir.DataType.FLOAT)
        and all(map(is_constant, operands(node)[1:]))
        and not is_asymmetric(node)
        and not attribute(node, "block_size", 0)
        and scale is not None
        and scale.dtype == np.float32
        and bool(np.all(scale > 0))
    )


def output_steps(model: ir.Model, names: Sequence[str]) -> dict[str, float | None]:
    """For each output behind a rounded activation, its step; None where it has no fixed one."""
    varying, rounded = (
        set(model.graph.inputs) - set(model.graph.initializers.values()),
        set[ir.Value](),
    )
    for node in model.graph:
        if varying.intersection(read := reads(node)):
            varying.update(node.outputs)
            rounds = any(has(inner, Trait.QUANTISES) for inner in (node, *inner_nodes(node)))
            if rounds or rounded.intersection(read):
                rounded.update(node.outputs)
    return {str(value.name): _step(value) for value in rounded if value.name in names}


def _step(value: ir.Value) -> float | None:
    while (node := value.producer()) and has(node, Trait.SELECTS):
        value = operands(node)[0]
    if node and has(node, Trait.QUANTISES) and value is node.outputs[0] and is_integer(value):
        return 1.0
    scale = constant_of(operand(node, 1)) if node and has(node, Trait.DEQUANTISES) else None
    return None if scale is None else float(scale.max())
