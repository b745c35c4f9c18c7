"""The outputs that keep the conditions of pinned branches alive."""

import onnx_ir as ir

from harness.artifact.manifest import GUARD_PREFIX
from harness.ops.graph import remove_dead_nodes


def is_guard(value: ir.Value) -> bool:
    """Whether it is the output that keeps a pinned branch's condition alive."""
    return value.is_graph_output() and str(value.name).startswith(GUARD_PREFIX)


def drop_guards(model: ir.Model) -> None:
    """Plain ONNX has no way to fail where a pinned branch is not the one to take."""
    model.graph.outputs[:] = [value for value in model.graph.outputs if not is_guard(value)]
    remove_dead_nodes(model)
