"""Harmless indices and divisors for work that `--dense` computes and then discards.

The original model never ran that work, so a bad value in it must not be an error.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from harness.frontend.analysis.checks import checked_operand, required_check
from harness.frontend.analysis.intervals import Intervals
from harness.ops.graph import Editor
from harness.ops.nodes import static_shape
from harness.ops.registry import op_of


class OperandMasks:
    """Masks are applied after folding, so that operands which become constants stay so."""

    def __init__(self, editor: Editor) -> None:
        self._editor, self._graph = editor, editor.model.graph
        # By the name of a mask: each node, its operand's position, and that operand's old shape.
        self._pending: dict[str | None, list[tuple[ir.Node, int, ir.Shape | None]]] = {}

    def add(self, nodes: Iterable[ir.Node], is_chosen: ir.Value) -> None:
        """`is_chosen` is a scalar, or has an element for each row that the nodes work on."""
        found = [
            (node, position, getattr(node.inputs[position], "shape", None))
            for node in sorted(nodes, key=lambda node: str(node.name))
            if (position := checked_operand(node)) is not None
        ]
        if found:
            self._graph.outputs.append(is_chosen)  # Or folding could drop it.
            self._pending[is_chosen.name] = found

    def apply(self) -> None:
        if not self._pending:
            return
        editor, intervals = Editor(self._editor.model), Intervals(self._editor.model)
        for is_chosen in [value for value in self._graph.outputs if value.name in self._pending]:
            self._graph.outputs.remove(is_chosen)
            for node, position, before in self._pending[is_chosen.name]:
                value = node.inputs[position]
                required = None if node.graph is None else required_check(node)
                if value is not None and required and not intervals.proves(required.check, value):
                    _mask(node, position, before, is_chosen, editor)


def _mask(
    node: ir.Node, position: int, before: ir.Shape | None, is_chosen: ir.Value, editor: Editor
) -> None:
    def add(op: str, *inputs: ir.Value) -> ir.Value:
        node.prepend(added := editor.node(op, inputs, f"{node.name}/{op}"))
        return added.outputs[0]

    value = node.inputs[position]
    assert value is not None and value.dtype is not None
    if rows := static_shape(is_chosen):
        # The rows lie on the axis whose size depended on the data.
        shape = static_shape(value) or ()
        was_open = (n for n in range(len(shape)) if before is None or before.is_dynamic(n))
        axis = next((n for n in was_open if shape[n] == rows[0]), None)
        if axis is None:
            return
        sizes = np.array([-1, *[1] * (len(shape) - 1 - axis)], np.int64)
        is_chosen = add("Reshape", is_chosen, editor.constant(f"{node.name}/rows", sizes))
    harmless = np.array(op_of(node) in ("Div", "Mod"), value.dtype.numpy())
    masked = add("Where", is_chosen, value, editor.constant(f"{node.name}/harmless", harmless))
    masked.type, masked.shape = value.type, value.shape
    node.replace_input_with(position, masked)
