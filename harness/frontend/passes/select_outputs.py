"""Postcondition: the graph computes the named tensors, and takes only the inputs they need."""

from collections.abc import Sequence

import onnx_ir as ir

from harness.ops.graph import remove_dead_nodes
from harness.ops.nodes import is_used
from harness.support.diagnostics import Diagnostics
from harness.support.options import require_choice


def select_outputs(model: ir.Model, names: Sequence[str], diagnostics: Diagnostics) -> None:
    graph = model.graph
    values = {value.name: value for node in graph for value in node.outputs if value.name}
    values |= {str(value.name): value for value in graph.inputs}
    for name in names:
        require_choice("tensor", name, values)
    graph.outputs[:] = [values[name] for name in dict.fromkeys(names)]
    remove_dead_nodes(model)
    graph.inputs[:] = [value for value in graph.inputs if is_used(value)]
    diagnostics.rewrote("selected_outputs", None, f"The model is cut at: {', '.join(names)}.")
