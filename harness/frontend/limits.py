"""Refusing, before any work, a model that would not end."""

from collections.abc import Iterable

import onnx

from harness.errors import InputError

MOST_NESTING, MOST_NODES = 16, 500_000


def require_bounded(model: onnx.ModelProto) -> None:
    """Nesting counts subgraphs and calls of functions; nodes are counted with those inlined."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    left = MOST_NODES

    def walk(nodes: Iterable[onnx.NodeProto], depth: int) -> None:
        nonlocal left
        if depth > MOST_NESTING:
            raise InputError(
                f"The model nests subgraphs or functions over {MOST_NESTING} deep, or a function "
                "calls itself."
            )
        for node in nodes:
            if (left := left - 1) < 0:
                raise InputError(
                    f"With its functions inlined, the model has over {MOST_NODES:,} nodes."
                )
            if functions and (called := functions.get((node.domain, node.op_type, node.overload))):
                walk(called.node, depth + 1)
            for attribute in node.attribute:
                if attribute.type == onnx.AttributeProto.GRAPH:
                    walk(attribute.g.node, depth + 1)

    walk(model.graph.node, 0)
