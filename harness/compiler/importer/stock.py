"""TVM's own converters, for the operators where they agree with ONNX's tests."""

import onnx_ir as ir

from harness.compiler.dataflow import Expr
from harness.compiler.importer.node import Node, converts


@converts("GridSample", "AffineGrid")
def stock(node: Node) -> Expr:
    from tvm.relax.frontend.onnx import onnx_frontend

    importer = onnx_frontend.ONNXGraphImporter({}, "float32")
    importer.bb = node.builder
    attributes = importer._parse_attr(ir.serde.serialize_node(node.source).attribute)
    inputs = onnx_frontend.onnx_input(node.inputs)
    return node.capture(lambda: importer._convert_operator(node.op, inputs, attributes, node.opset))
