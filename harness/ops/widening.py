"""From a 16-bit float to float32, in a node's attributes and in constants."""

import numpy as np
import onnx_ir as ir

_FLOAT = ir.DataType.FLOAT


def attributes_of_type(node: ir.Node, dtype: ir.DataType) -> list[ir.Attr]:
    """Those that name the type, or hold a tensor of it."""
    return [
        found
        for found in node.attributes.values()
        if (found.type == ir.AttributeType.TENSOR and found.value.dtype == dtype)
        or (found.name in ("to", "dtype", "output_dtype") and found.value == dtype)
    ]


def widen_attributes(node: ir.Node, dtype: ir.DataType) -> None:
    for found in attributes_of_type(node, dtype):
        wide = widened(found.value) if found.type == ir.AttributeType.TENSOR else int(_FLOAT)
        node.attributes[found.name] = ir.Attr(found.name, found.type, wide)


def widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Converted at each use, so that a large model is never in memory twice."""
    return ir.LazyTensor(
        lambda: ir.Tensor(tensor.numpy().astype(np.float32)),
        _FLOAT,
        ir.Shape(tensor.shape.numpy()),
        name=tensor.name,
    )
