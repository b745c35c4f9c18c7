"""Types and shapes of one node's outputs, from those of its inputs."""

import copy

import numpy as np
import onnx
import onnx_ir as ir

from harness.errors import InputError, UnsupportedError
from harness.graph.analysis.einsum import einsum_shape
from harness.graph.analysis.settings import shape_operands
from harness.graph.edit import (
    attribute,
    constant_of,
    is_constant,
    is_used,
    operand,
    operands,
    static_shape,
    subgraphs,
)
from harness.graph.ort import evaluate_node
from harness.options import format_shape

_LARGEST_SHAPE_OPERAND = 4096
# The first opset whose inference is right for the earlier ones too.
INFERRED_FROM = {
    # Earlier schemas count a last ceil_mode window that starts in the padding. No runtime does.
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), 22),
    # Earlier schemas infer nothing.
    **{"Compress": 11, "GreaterOrEqual": 16, "LessOrEqual": 16},
    # Exporters wrote negative axes before the schemas allowed them, and ONNX Runtime takes them.
    **dict.fromkeys(("Concat", "Flatten", "Split", "Squeeze", "Unsqueeze"), 11),
}
# ONNX defines these as functions, and infers nothing for some or all of their versions.
LIKE_THEIR_INPUT = frozenset({"GroupNormalization", "MeanVarianceNormalization"})
_SHAPED_BY_DATA = frozenset(
    "ImageDecoder NonMaxSuppression NonZero StringNormalizer StringSplit Unique".split()
)


def infer_outputs(node: ir.Node, opset: int) -> None:
    """Set what can be known of the outputs. A node's subgraphs must have been inferred already."""
    # Of a custom operator, what the file declares is all that can be known.
    for value in node.outputs if node.domain == "" else ():
        value.shape = None
    if subgraphs(node):
        _infer_control_flow(node)
    elif node.domain == "" and all(value.type is not None for value in operands(node)):
        _infer_from_schema(node, opset)
        if node.op_type in ("Resize", "Upsample"):
            _infer_scaled_shape(node, opset)
        elif node.op_type == "Einsum":
            _infer_einsum_shape(node)
        elif node.op_type in LIKE_THEIR_INPUT:
            x, result = operands(node)[0], node.outputs[0]
            result.type, result.shape = copy.copy(x.type), copy.copy(x.shape)


def measure_outputs(node: ir.Node, opset: int) -> None:
    """Where inference leaves open a shape that no data can change, run the node on zeros."""
    unknown = [value for value in node.outputs if is_used(value) and static_shape(value) is None]
    if not unknown or subgraphs(node) or node.op_type in _SHAPED_BY_DATA:
        return
    deciding = operands(node)[1:] if node.op_type == "Compress" else shape_operands(node)
    is_tensor = (isinstance(value.type, ir.TensorType | None) for value in node.outputs)
    if not all(map(is_constant, deciding)) or not all(is_tensor):
        return
    zeros = {}
    for value in (value for value in operands(node) if not is_constant(value)):
        shape, kind = static_shape(value), value.type
        if shape is None or not isinstance(kind, ir.TensorType) or kind.dtype.is_string():
            return
        zeros[str(value.name)] = np.zeros(shape, kind.dtype.numpy())
    results = evaluate_node(node, opset, zeros) if zeros else None
    for value, result in zip(node.outputs, results or (), strict=False):
        if result is not None and value in unknown:
            value.type, value.shape = ir.TensorType(ir.Tensor(result).dtype), ir.Shape(result.shape)


def _infer_from_schema(node: ir.Node, opset: int) -> None:
    if not onnx.defs.has(node.op_type, opset):
        raise UnsupportedError(str(node.name), node.op_type, f"opset {opset} has no such operator.")
    opset = max(opset, INFERRED_FROM.get(node.op_type, opset))
    types, data = {}, {}
    for value in operands(node):
        types[str(value.name)] = ir.serde.serialize_value(value).type
        if value.const_value is not None and value.const_value.size <= _LARGEST_SHAPE_OPERAND:
            data[str(value.name)] = ir.serde.serialize_tensor(value.const_value)
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opset),
            ir.serde.serialize_node(node),
            types,
            data,
            opset_imports=[onnx.helper.make_opsetid("", opset)],
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        given = ", ".join(_describe(value) for value in operands(node))
        raise InputError(
            f"Node '{node.name}' ({node.op_type}) cannot take {given}: {error}. "
            "Check the model and any --shape."
        ) from error
    for value in node.outputs:
        if proto := inferred.get(value.name or ""):
            value.type = ir.serde.deserialize_type_proto_for_type(proto)
            value.shape = ir.serde.deserialize_type_proto_for_shape(proto)


def _describe(value: ir.Value) -> str:
    return (
        f"{value.dtype} {'of unknown shape' if value.shape is None else format_shape(value.shape)}"
    )


def resize_scales(node: ir.Node, opset: int) -> np.ndarray | None:
    """The constant scales of a Resize or Upsample, one for each axis; None if it gives sizes."""
    scales = attribute(node, "scales", constant_of(operand(node, 2 if opset >= 11 else 1)))
    shape = operands(node)[0].shape
    if scales is None or len(scales) == 0 or shape is None:
        return None
    full = np.ones(len(shape), np.float32)
    full[list(attribute(node, "axes", range(len(shape))))] = scales
    return full


def _infer_scaled_shape(node: ir.Node, opset: int) -> None:
    """Runtimes multiply in float32, where 10 * 0.7 is 7 and not 6.99."""
    shape, scales = static_shape(node.inputs[0]), resize_scales(node, opset)
    if shape is not None and scales is not None:
        node.outputs[0].shape = ir.Shape([int(n) for n in np.array(shape, np.float32) * scales])


def _infer_einsum_shape(node: ir.Node) -> None:
    """ONNX takes a label's size from its first operand, even where that is 1 and broadcasts."""
    shapes = [shape for value in node.inputs if (shape := static_shape(value)) is not None]
    if len(shapes) == len(node.inputs):
        node.outputs[0].shape = ir.Shape(einsum_shape(attribute(node, "equation"), shapes))


def _infer_control_flow(node: ir.Node) -> None:
    bodies = subgraphs(node)
    for index, value in enumerate(node.outputs):
        results = [body.outputs[index + (node.op_type == "Loop")] for body in bodies]
        value.type = results[0].type
        shapes = [result.shape for result in results if result.shape is not None]
        if node.op_type == "If" and len(shapes) == 2 and len(shapes[0]) == len(shapes[1]):
            pairs = zip(*shapes, strict=True)
            value.shape = ir.Shape([a if isinstance(a, int) and a == b else None for a, b in pairs])
