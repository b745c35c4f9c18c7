"""Routers of a mixture of experts that tracing has frozen on the experts that one input chose."""

import onnx_ir as ir

from harness.graph.edit import (
    all_nodes,
    attribute,
    constant_of,
    consumers,
    inner_nodes,
    operands,
    producers,
    reachable,
)
from harness.journal import FrozenRouter

_KEEP_INDICES = frozenset(
    "Cast Concat Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile "
    "Transpose Unsqueeze".split()
)
_LAYERS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})


def frozen_routers(model: ir.Model) -> list[FrozenRouter]:
    routers = (node for node in all_nodes(model) if node.op_type in ("TopK", "ArgMax"))
    return [found for found in map(_examined, routers) if found]


def _examined(router: ir.Node) -> FrozenRouter | None:
    shape = operands(router)[0].shape
    count = (
        shape[attribute(router, "axis", -1 if router.op_type == "TopK" else 0)] if shape else None
    )
    if not isinstance(count, int):
        return None
    before, tests, pending = reachable([router], producers), [], [router.outputs[-1]]
    seen: set[int] = set()
    while pending:
        for user, position in pending.pop().uses():
            other = operands(user)[0 if position else -1]
            if user.op_type == "Equal" and (numbers := constant_of(other)) is not None:
                tests.append(user)
                seen.update(map(int, numbers.flat))
            elif user.op_type in _KEEP_INDICES and (position == 0 or user.op_type == "Concat"):
                pending += user.outputs
            elif user.op_type == "OneHot" or _picks_among_experts(user, other, before):
                return None
    missing = sorted(set(range(count)) - seen)
    if not missing or not _gates_experts(tests, before):
        return None
    message = (
        f"This router chooses among {count} experts, but only {sorted(seen)} are in the file: an "
        f"input that is routed to {missing} gets a wrong answer. Tracing dropped the experts that "
        "its sample did not use, and their weights with them. Export again with every expert "
        "computed (no Python `if` on the routing mask), or with torch.cond."
    )
    return FrozenRouter("frozen_router", router.name, message, count, missing)


def _picks_among_experts(user: ir.Node, data: ir.Value, before: set[ir.Node]) -> bool:
    """A gather from anything but the router's own scores reaches every expert."""
    return user.op_type.startswith("Gather") and data.producer() not in before


def _gates_experts(tests: list[ir.Node], before: set[ir.Node]) -> bool:
    """Comparing a predicted class with a constant is ordinary. Choosing layers by it is not."""

    def is_layer(node: ir.Node) -> bool:
        return any(inner.op_type in _LAYERS for inner in (node, *inner_nodes(node)))

    masks = set(tests) | reachable(tests, consumers, lambda node: not is_layer(node))
    fed = {user for node in masks for user in consumers(node) if is_layer(user)}
    if any(node.op_type == "If" for node in fed) or (
        fed and any(n.op_type == "NonZero" for n in masks)
    ):
        return True
    gates = [node for node in masks if node.op_type in ("Mul", "Where")]
    sides = set(gates) | reachable(gates, producers, lambda node: not is_layer(node))
    weighted = {source for node in sides for source in producers(node) if is_layer(source)} - before
    is_mixed = any(node.op_type in ("Add", "Sum") for node in masks)
    return bool(weighted) and (bool(fed) or is_mixed or len(weighted) >= len(tests) > 1)
