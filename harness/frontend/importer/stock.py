"""TVM's own converters, for the operators where they agree with ONNX's tests."""

import onnx_ir as ir

from harness.frontend.importer.node import Node, converts
from harness.support.relax.exprs import Expr
from harness.support.relax.private import collecting_bindings, convert_onnx_node


@converts("GridSample", "AffineGrid")
def stock(node: Node) -> Expr:
    with collecting_bindings(node.builder, node.bindings):
        proto = ir.serde.serialize_node(node.source)
        return convert_onnx_node(node.builder, proto, node.inputs, node.opset)
