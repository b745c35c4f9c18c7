"""Postcondition: no random operator is left. Each reads its counter from the input RANDOM_STATE."""

import onnx_ir as ir
from onnx_ir.passes import common

from harness.ops.builder import Builder
from harness.ops.decompositions.random import draw
from harness.ops.graph import Editor, all_nodes, subgraphs
from harness.ops.nodes import attribute, operands
from harness.ops.random_state import RANDOM_STATE
from harness.ops.registry import Trait, has, op_of


def add_generator(model: ir.Model) -> None:
    """It needs no other pass, so that the reference can have it too."""
    nodes = [node for node in all_nodes(model) if has(node, Trait.RANDOM)]
    if not nodes:
        return
    if not all(value.dtype and value.shape for node in nodes for value in operands(node)):
        common.ShapeInferencePass(strict_mode=False, data_prop=False)(model)
    state = ir.val(RANDOM_STATE.name, ir.DataType.UINT64, ir.Shape(RANDOM_STATE.shape))
    model.graph.inputs.append(state)
    _replace_within(model.graph, Editor(model), state, [])


def _replace_within(graph: ir.Graph, editor: Editor, state: ir.Value, loops: list[ir.Node]) -> None:
    for node in list(graph):
        for body in subgraphs(node):
            _replace_within(body, editor, state, loops if op_of(node) == "If" else [*loops, node])
        if has(node, Trait.RANDOM):
            builder = Builder(node, editor)
            if others := [op_of(loop) for loop in loops if op_of(loop) != "Loop"]:
                builder.refuse(
                    f"it is random, and a {others[0]} has no iteration number. Use a Loop."
                )
            iterations = [attribute(loop, "body").inputs[0] for loop in loops]
            editor.replace(node, [draw(builder, state, iterations)])
