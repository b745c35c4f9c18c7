"""Operators written as graphs of other ONNX operators, so that every target serves them."""

import onnx_ir as ir

from harness.ops.builder import Builder, Results
from harness.ops.decompositions import loops, sequences  # noqa: F401  They fill the registry.
from harness.ops.decompositions.functions import inline_function
from harness.ops.graph import Editor
from harness.ops.registry import lookup


def decompose(node: ir.Node, editor: Editor) -> tuple[list[ir.Node], Results] | None:
    """The nodes that it has put before this one, and the values that replace its outputs."""
    builder, rule = Builder(node, editor), lookup(node).decomposition
    results = (rule and rule(builder)) or inline_function(builder)
    return None if results is None else (builder.nodes, results)
