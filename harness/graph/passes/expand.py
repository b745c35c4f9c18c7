"""Nodes that stand for a graph: short loops, and operators that ONNX defines as functions.

Each function here puts that graph's nodes before the node, and returns them with their results.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir

from harness.graph.edit import (
    Editor,
    attribute,
    constant_of,
    operand,
    operands,
    opset,
    static_shape,
)

MOST_UNROLLED_NODES, MOST_UNROLLED_STEPS = 4096, 64
MOST_UNROLLED_IN_ALL = 20_000  # Nested loops multiply.
# These have functions too, but a converter of their own is faster, or exact where the body is not.
CONVERTED = frozenset(
    "CastLike Celu Clip Elu Gelu GreaterOrEqual GroupNormalization HardSigmoid HardSwish "
    "LayerNormalization LeakyRelu LessOrEqual LogSoftmax MeanVarianceNormalization Mish PRelu "
    "RMSNormalization Range ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare Relu "
    "Selu Shrink Softmax Softplus Softsign Swish ThresholdedRelu".split()
)
Expansion = tuple[list[ir.Node], list[ir.Value | None]]


def expand(node: ir.Node, editor: Editor) -> Expansion | None:
    splicer = _Splicer(node, editor)
    results = {"Loop": splicer.loop, "Scan": splicer.scan}.get(node.op_type, splicer.function)()
    return None if results is None else (splicer.nodes, results)


class _Splicer:
    def __init__(self, node: ir.Node, editor: Editor) -> None:
        self.node, self.editor, self.nodes = node, editor, list[ir.Node]()
        self.opset = opset(editor.model)

    def function(self) -> list[ir.Value | None] | None:
        node, op = self.node, self.node.op_type
        inputs = list(dict.fromkeys(operands(node)))
        if op in CONVERTED or not onnx.defs.has(op, self.opset) or not all(v.type for v in inputs):
            return None
        schema: Any = onnx.defs.get_schema(op, self.opset)
        if not (schema.has_function or schema.has_context_dependent_function):
            return None
        outputs = [onnx.helper.make_empty_tensor_value_info(v.name) for v in node.outputs if v.name]
        typed = list(map(ir.serde.serialize_value, inputs))
        graph = onnx.helper.make_graph([ir.serde.serialize_node(node)], op, typed, outputs)
        alone = onnx.helper.make_model(
            graph, opset_imports=[onnx.helper.make_opsetid("", self.opset)]
        )
        try:
            inlined = onnx.inliner.inline_selected_functions(
                alone, [("", op)], inline_schema_functions=True
            )
        except (RuntimeError, ValueError, onnx.checker.ValidationError):
            return None
        if any(inner.op_type == op for inner in inlined.graph.node):
            return None
        results = iter(self._splice(ir.from_proto(inlined).graph, inputs))
        return [next(results) if value.name else None for value in node.outputs]

    def loop(self) -> list[ir.Value | None] | None:
        node, body = self.node, attribute(self.node, "body")
        count, condition = constant_of(operand(node, 0)), operand(node, 1)
        starts = condition is None or bool(constant_of(condition))
        if count is None or not starts or not always_continues(body):
            return None
        if not self._may_unroll(count.item(), body):
            return None
        carried, rows = [value for value in node.inputs[2:] if value], []
        for step in range(count.item()):
            fixed = [self._constant(np.int64(step)), self._constant(np.True_)]
            _, *results = self._splice(body.clone(allow_outer_scope_values=True), fixed + carried)
            carried = results[: len(carried)]
            rows.append(results[len(carried) :])
        return [*carried, *(self._stack(column, 0) for column in zip(*rows, strict=True))]

    def scan(self) -> list[ir.Value | None] | None:
        node, body, inputs = self.node, attribute(self.node, "body"), operands(self.node)
        state = len(inputs) - attribute(node, "num_scan_inputs")

        def ways(side: str, count: int) -> list[tuple[int, int]]:
            lists = (
                attribute(node, f"scan_{side}_{w}", [0] * count) for w in ("axes", "directions")
            )
            return list(zip(*lists, strict=True))

        carried, scanned, rows = inputs[:state], inputs[state:], []
        reading, shape = ways("input", len(scanned)), static_shape(scanned[0])
        if (
            self.opset < 11
            or shape is None
            or not self._may_unroll(count := shape[reading[0][0]], body)
        ):
            return None
        for step in range(count):
            items = [
                self._add(
                    "Gather", [x, self._constant(np.int64(~step if back else step))], axis=axis
                )
                for x, (axis, back) in zip(scanned, reading, strict=True)
            ]
            results = self._splice(body.clone(allow_outer_scope_values=True), carried + items)
            carried = results[:state]
            rows.append(results[state:])
        columns = zip(zip(*rows, strict=True), ways("output", len(rows[0])), strict=True)
        stacks = (self._stack(x[:: -1 if back else 1], axis) for x, (axis, back) in columns)
        return [*carried, *stacks]

    def _may_unroll(self, steps: int, body: ir.Graph) -> bool:
        size, meta = steps * max(sum(1 for _ in body.all_nodes()), 1), self.editor.model.meta
        total = meta.get("unrolled", 0) + size
        if (
            0 < steps <= MOST_UNROLLED_STEPS
            and size <= MOST_UNROLLED_NODES
            and total <= MOST_UNROLLED_IN_ALL
        ):
            meta["unrolled"] = total
            return True
        return False

    def _constant(self, value: np.generic | np.ndarray) -> ir.Value:
        return self.editor.constant(f"{self.node.name}/constant", np.asarray(value))

    def _add(self, op: str, inputs: list[ir.Value], **attributes: object) -> ir.Value:
        self.nodes.append(self.editor.node(op, inputs, f"{self.node.name}/{op}", **attributes))
        self.node.prepend(self.nodes[-1])
        return self.nodes[-1].outputs[0]

    def _stack(self, values: Sequence[ir.Value], axis: int) -> ir.Value:
        if self.opset < 13:
            parts = [self._add("Unsqueeze", [value], axes=[axis]) for value in values]
        else:
            axes = self._constant(np.array([axis], np.int64))
            parts = [self._add("Unsqueeze", [value, axes]) for value in values]
        return self._add("Concat", parts, axis=axis)

    def _splice(self, graph: ir.Graph, arguments: list[ir.Value]) -> list[ir.Value]:
        given = dict(zip(graph.inputs, arguments, strict=True))
        for value in graph.initializers.values():
            assert value.const_value is not None
            given[value] = self._constant(value.const_value.numpy())
        results, nodes = [given.get(value, value) for value in graph.outputs], list(graph)
        graph.outputs.clear()
        for parameter, argument in given.items():
            parameter.replace_all_uses_with(argument)
        for inner in ir.traversal.RecursiveGraphIterator(graph):
            inner.name = self.editor.fresh_name(f"{self.node.name}/{inner.name or inner.op_type}")
            for value in (value for value in inner.outputs if value.name):
                value.name = self.editor.fresh_name(f"{inner.name}_output")
        graph.remove(nodes)
        self.node.prepend(nodes)
        self.nodes += nodes
        return results


def always_continues(body: ir.Graph) -> bool:
    condition = body.outputs[0]
    while (source := condition.producer()) and source.op_type == "Identity":
        condition = operands(source)[0]
    return condition is body.inputs[1] or bool(constant_of(condition))
