"""The builder with which a decomposition writes the nodes that replace another."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from harness.ops.graph import Editor, opset
from harness.ops.nodes import give_up
from harness.ops.registry import Trait, define, op_of

Results = list[ir.Value | None]
MOST_UNROLLED_NODES, MOST_UNROLLED_STEPS = 4096, 64
MOST_UNROLLED_IN_ALL = 20_000  # Nested loops multiply.


class Builder:
    """It puts new nodes before `node`, and lists them in `nodes`."""

    def __init__(self, node: ir.Node, editor: Editor) -> None:
        self.node, self.editor, self.nodes = node, editor, list[ir.Node]()
        self.opset = opset(editor.model)

    def constant(self, value: np.generic | np.ndarray) -> ir.Value:
        return self.editor.constant(f"{self.node.name}/constant", np.asarray(value))

    def integers(self, values: int | Sequence[int]) -> ir.Value:
        return self.constant(np.array(values, np.int64))

    def add(self, op: str, inputs: Sequence[ir.Value], **attributes: object) -> ir.Value:
        self.insert(self.editor.node(op, inputs, f"{self.node.name}/{op}", **attributes))
        return self.nodes[-1].outputs[0]

    def insert(self, node: ir.Node) -> None:
        self.node.prepend(node)
        self.nodes.append(node)

    def pick(self, x: ir.Value, axis: int, index: int) -> ir.Value:
        return self.add("Gather", [x, self.integers(index)], axis=axis)

    def stack(self, values: Sequence[ir.Value], axis: int) -> ir.Value:
        if self.opset < 13:
            parts = [self.add("Unsqueeze", [value], axes=[axis]) for value in values]
        else:
            axes = self.integers([axis])
            parts = [self.add("Unsqueeze", [value, axes]) for value in values]
        return self.add("Concat", parts, axis=axis)

    def may_unroll(self, steps: int, body: ir.Graph) -> bool:
        """If so, the steps are counted against the model's limit."""
        size, meta = steps * max(sum(1 for _ in body.all_nodes()), 1), self.editor.model.meta
        total = meta.get("unrolled", 0) + size
        if (
            0 < steps <= MOST_UNROLLED_STEPS
            and size <= MOST_UNROLLED_NODES
            and total <= MOST_UNROLLED_IN_ALL
        ):
            meta["unrolled"] = total
            return True
        if steps > 0:
            give_up(self.node, "not_unrolled", f"its {steps:,} steps would make {size:,} nodes.")
        return False

    def call(self, body: ir.Graph, arguments: Sequence[ir.Value]) -> list[ir.Value]:
        """Add a copy of the body's nodes. Returns its results."""
        graph = body.clone(allow_outer_scope_values=True)
        given = dict(zip(graph.inputs, arguments, strict=True))
        for value in graph.initializers.values():
            assert value.const_value is not None
            given[value] = self.constant(value.const_value.numpy())
        results, nodes = [given.get(value, value) for value in graph.outputs], list(graph)
        graph.outputs.clear()
        for parameter, argument in given.items():
            parameter.replace_all_uses_with(argument)
        for inner in ir.traversal.RecursiveGraphIterator(graph):
            inner.name = self.editor.fresh_name(f"{self.node.name}/{inner.name or op_of(inner)}")
            for value in (value for value in inner.outputs if value.name):
                value.name = self.editor.fresh_name(f"{inner.name}_output")
        graph.remove(nodes)
        self.node.prepend(nodes)
        self.nodes += nodes
        return results


Rule = Callable[[Builder], Results | None]


def decomposes(names: str, domain: str = "", traits: Trait = Trait.NONE) -> Callable[[Rule], Rule]:
    """A rule returns a value for each of the node's outputs, or None to leave the node."""

    def register(rule: Rule) -> Rule:
        define(names, traits, domain, decomposition=rule)
        return rule

    return register
