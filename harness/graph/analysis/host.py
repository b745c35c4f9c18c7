"""Which nodes cannot be compiled for static shapes, and so run on the host."""

import onnx_ir as ir

from harness.graph.edit import inner_nodes, is_used, operands, reads, static_shape

_HOST_ONLY = frozenset({"Loop", "Scan", "RoiAlign", "Det"})


def host_reasons(graph: ir.Graph) -> dict[ir.Node, str]:
    """Whatever follows a host node is one too, so the library stays one static call."""
    reasons: dict[ir.Node, str] = {}
    for node in graph:
        own = next(filter(None, map(_own_reason, (node, *inner_nodes(node)))), None)
        if own or any(value.producer() in reasons for value in reads(node)):
            reasons[node] = own or "it follows a node that runs there"
    return reasons


def _own_reason(node: ir.Node) -> str | None:
    if node.op_type in _HOST_ONLY:
        return f"there is no kernel for {node.op_type}"
    values = [*operands(node), *filter(is_used, node.outputs)]
    is_static = all(
        isinstance(v.type, ir.TensorType) and static_shape(v) is not None for v in values
    )
    return None if is_static else "a shape in it depends on the data"
