"""Which outputs have rows whose order comes from a ranking."""

from collections.abc import Sequence

import onnx_ir as ir

from harness.ops.graph import inner_nodes
from harness.ops.nodes import attribute, constant_of, operand
from harness.ops.registry import op_of


def ranked_outputs(model: ir.Model, names: Sequence[str]) -> dict[str, set[int | None]]:
    """For each output behind a TopK or NMS, how many rows those give; None if unknown."""
    counts: dict[ir.Value, set[int | None]] = {}
    for node in model.graph:
        inner = inner_nodes(node)
        found = {
            count for n in (node, *inner) for v in n.inputs if v for count in counts.get(v, ())
        }
        found |= {_count(n) for n in (node, *inner) if op_of(n) in ("TopK", "NonMaxSuppression")}
        if found:
            counts.update(dict.fromkeys(node.outputs, found))
    return {str(value.name): found for value, found in counts.items() if value.name in names}


def _count(node: ir.Node) -> int | None:
    if op_of(node) != "TopK":
        return None
    k = operand(node, 1)
    source = k and k.producer()
    if source and op_of(source) == "Constant" and (tensor := attribute(source, "value")):
        return int(tensor.numpy().item())
    given = constant_of(k)
    return attribute(node, "k") if given is None else int(given.item())
