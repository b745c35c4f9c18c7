"""Operators that ONNX defines as functions."""

from typing import Any

import onnx.inliner
import onnx_ir as ir

from harness.ops.builder import Builder, Results
from harness.ops.graph import reads
from harness.ops.nodes import give_up
from harness.ops.registry import Trait, has, op_of


def inline_function(builder: Builder) -> Results | None:
    node, op, opset = builder.node, op_of(builder.node), builder.opset
    if has(node, Trait.HAS_CONVERTER) or has(node, Trait.RANDOM) or not onnx.defs.has(op, opset):
        return None
    schema: Any = onnx.defs.get_schema(op, opset)
    if not (schema.has_function or schema.has_context_dependent_function):
        return None
    inputs = list(dict.fromkeys(reads(node)))
    if not all(value.type for value in inputs):
        return None
    outputs = [onnx.helper.make_empty_tensor_value_info(v.name) for v in node.outputs if v.name]
    typed = list(map(ir.serde.serialize_value, inputs))
    graph = onnx.helper.make_graph([ir.serde.serialize_node(node)], op, typed, outputs)
    alone = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
    try:
        inlined = onnx.inliner.inline_selected_functions(
            alone, [("", op)], inline_schema_functions=True
        )
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        give_up(node, "not_expanded", f"ONNX cannot inline its function: {error}")
        return None
    if any(op_of(inner) == op for inner in inlined.graph.node):
        give_up(node, "not_expanded", "ONNX has no function for these types and attributes.")
        return None
    results = iter(builder.call(ir.from_proto(inlined).graph, inputs))
    return [next(results) if value.name else None for value in node.outputs]
