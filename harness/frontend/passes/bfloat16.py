"""bfloat16: models that hold it, and `--precision bf16`. Only dot products compute in it."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from harness.errors import InputError
from harness.frontend.analysis.precision import fp16_candidates
from harness.ops.builder import Builder
from harness.ops.graph import Editor, all_nodes, opset, remove_dead_nodes
from harness.ops.nodes import constant_of, is_constant, names_of, operands
from harness.ops.registry import Trait, has, op_of
from harness.ops.widening import attributes_of_type, widen_attributes
from harness.support.diagnostics import Diagnostics

_BFLOAT16, _FLOAT = ir.DataType.BFLOAT16, ir.DataType.FLOAT
_CAST_OPSET = 13  # The first whose Cast takes bfloat16.


def require_bfloat16_casts(model: ir.Model) -> None:
    """For a command that writes the graph as ONNX. A build needs no such opset."""
    if opset(model) < _CAST_OPSET:
        raise InputError(
            f"ONNX has bfloat16 from opset {_CAST_OPSET} on, and this is opset {opset(model)}."
        )


def bf16_nodes(graph: ir.Graph, kept: Collection[str]) -> list[ir.Node]:
    """The layers with constant weights that FP16 would narrow, and the other nodes that it would
    narrow which read their operands. Those tensors then need no float32 copy."""
    safe = {node for node in fp16_candidates(graph) if not names_of(node).intersection(kept)}
    rounded = {node.inputs[0] for node in safe if _is_layer(node)}
    return [node for node in graph if node in safe and rounded.intersection(operands(node))]


def _is_layer(node: ir.Node) -> bool:
    return (
        has(node, Trait.MATMUL)
        and is_constant(node.inputs[1])
        and not is_constant(node.inputs[0])
        and "packed" not in operands(node)[1].meta
    )


def to_bf16(model: ir.Model, chosen: Collection[ir.Node], diagnostics: Diagnostics) -> None:
    editor, layers = Editor(model), list(filter(_is_layer, chosen))
    rounded: dict[Any, Any] = dict.fromkeys(node.inputs[0] for node in layers)
    for node in layers:
        if (weights := operands(node)[1]) not in rounded:
            data = np.asarray(constant_of(weights)).astype(_BFLOAT16.numpy()).astype(np.float32)
            rounded[weights] = editor.constant(f"{weights.name}/bf16", data)
        node.replace_input_with(1, rounded[weights])
        node.meta["in_bfloat16"] = True
    for node in chosen:
        for position, value in enumerate(node.inputs):
            if value and value in rounded and not is_constant(value):
                rounded[value] = rounded[value] or _rounding(
                    Builder(node, editor, _CAST_OPSET), value
                )
                node.replace_input_with(position, rounded[value])
    remove_dead_nodes(model)
    diagnostics.rewrote("bf16", None, f"{len(layers)} layers take their operands in BF16.")


def _rounding(g: Builder, x: ir.Value) -> ir.Value:
    for dtype in (_BFLOAT16, _FLOAT):
        result = g.add("Cast", [x], to=int(dtype))
        result.dtype, result.shape, x = dtype, x.shape, result
    return x


def holds_bfloat16(model: ir.Model) -> bool:
    """It needs no inferred types."""
    given = (x for graph in model.graphs() for x in (*graph.inputs, *graph.initializers.values()))
    in_attributes = (attributes_of_type(node, _BFLOAT16) for node in all_nodes(model))
    return any(x.dtype == _BFLOAT16 for x in given) or any(in_attributes)


def widen_bfloat16(model: ir.Model) -> bool:
    """Postcondition: inside the model, bfloat16 lies only between a Cast and the Cast back. Every
    node computes in float32, and rounds as it did. Returns whether there is any."""
    nodes = [
        node
        for node in all_nodes(model)
        if any(x.dtype == _BFLOAT16 for x in (*operands(node), *node.outputs))
    ]
    if not nodes:
        return False
    editor, main = Editor(model), model.graph
    wide: dict[ir.Value, ir.Value] = {}
    for graph in model.graphs():
        for value in [*graph.inputs, *graph.initializers.values()]:
            if value.dtype == _BFLOAT16 and (data := constant_of(value)) is not None:
                wide[value] = editor.constant(f"{value.name}/wide", data.astype(np.float32))
            elif value.dtype == _BFLOAT16 and graph is main:
                wide[value] = Builder(main[0], editor, _CAST_OPSET).cast(value, _FLOAT)
            elif value.dtype == _BFLOAT16:
                value.type = ir.TensorType(_FLOAT)
    for node in nodes:
        for position, given in enumerate(node.inputs):
            if given in wide:
                node.replace_input_with(position, wide[given])
        widen_attributes(node, _BFLOAT16)
        for value in [value for value in node.outputs if value.dtype == _BFLOAT16]:
            value.type = ir.TensorType(_FLOAT)
            node.meta["in_bfloat16"] = True
            _round_result(node, value, editor)
    for node in nodes:
        if op_of(node) == "Cast" and operands(node)[0].dtype == node.outputs[0].dtype:
            editor.replace(node, operands(node))
    remove_dead_nodes(model)
    return True


def with_float_interface(model: ir.Model) -> bool:
    """As `widen_bfloat16`, for ONNX Runtime, which takes and gives numpy no bfloat16."""
    graph, editor = model.graph, Editor(model)
    if not widen_bfloat16(model):
        return False
    for value in (value for value in graph.inputs if value.dtype == _BFLOAT16):
        value.type = ir.TensorType(_FLOAT)
    for position, value in enumerate(graph.outputs):
        if value.dtype == _BFLOAT16:
            graph.append(cast := editor.node("Cast", [value], f"{value.name}/wide", to=int(_FLOAT)))
            graph.outputs[position] = wide = cast.outputs[0]
            wide.dtype, wide.shape = _FLOAT, value.shape
            wide.name, value.name = value.name, wide.name
    return True


def _round_result(node: ir.Node, value: ir.Value, editor: Editor) -> None:
    graph, users = node.graph, list(value.uses())
    assert graph is not None
    is_result = graph is editor.model.graph and value.is_graph_output()
    if has(node, Trait.EXACT) and op_of(node) not in ("Cast", "Range") and not is_result:
        return
    node.append(anchor := ir.node("Identity", [], name=node.name))
    g = Builder(anchor, editor, _CAST_OPSET)
    rounded = _rounding(g, value)
    graph.remove(anchor)
    for user, position in users:
        user.replace_input_with(position, rounded)
    for position, output in enumerate(graph.outputs):
        if output is value:
            graph.outputs[position] = result = g.nodes[0].outputs[0] if is_result else rounded
            value.name, result.name = result.name, value.name
