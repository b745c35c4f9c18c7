"""Postcondition: the graph is static. What was not is cut off, as a program for the host."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from harness.errors import UnsupportedError
from harness.frontend.analysis.host import host_reasons
from harness.frontend.guards import is_guard
from harness.host import OPERATORS, Program
from harness.ops.graph import inner_nodes, opset, reads, remove_dead_nodes
from harness.ops.nodes import attribute, constant_of, is_used, static_shape, why_unknown
from harness.ops.registry import op_of

# What the host's version of an operator does not do: an attribute, and the values that it takes.
_LIMITS: dict[str, dict[str, tuple[Any, ...]]] = {
    "AveragePool": {"ceil_mode": (0,)},
    "BatchNormalization": {"training_mode": (0,), "spatial": (1,)},
    "ConvTranspose": {"auto_pad": ("NOTSET", "VALID"), "output_shape": ()},
    "MaxPool": {"ceil_mode": (0,)},
    **{
        op: {"reduction": ("none", "add", "mul", "max", "min")}
        for op in ("ScatterElements", "ScatterND")
    },
    "Resize": {"keep_aspect_ratio_policy": ("stretch",)},
}


@dataclass(frozen=True)
class Tail:
    """`program` takes what the static graph now gives, and gives the model's outputs."""

    program: Program
    reasons: dict[ir.Node, str]


def split_tail(model: ir.Model, reasons: dict[ir.Node, str] | None = None) -> Tail | None:
    """`reasons` names the nodes to cut off. By default, those that cannot be compiled."""
    graph, reasons = model.graph, host_reasons(model.graph) if reasons is None else reasons
    if not reasons:
        return None
    writer = _Writer(opset(model))
    results = [value for value in graph.outputs if not is_guard(value)]
    guards = [value for value in graph.outputs if is_guard(value)]
    read = [*(value for node in reasons for value in reads(node)), *results]
    writer.constants |= {str(v.name): data for v in read if (data := constant_of(v)) is not None}
    handed = [
        v
        for v in dict.fromkeys(read)
        if v.producer() not in reasons and v.name not in writer.constants
    ]
    program = Program(writer.graph(handed, list(reasons), results), writer.opset, writer.constants)
    graph.outputs[:] = handed + [value for value in guards if value.producer() not in reasons]
    for node in (inner for outer in reasons for inner in (outer, *inner_nodes(outer))):
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)
    graph.remove(list(reasons))
    remove_dead_nodes(model)
    return Tail(program, reasons)


class _Writer:
    def __init__(self, opset: int) -> None:
        self.opset, self.constants = opset, dict[str, np.ndarray]()

    def graph(self, inputs: Any, nodes: Any, outputs: Any) -> dict[str, Any]:
        return {
            "inputs": [value.name for value in inputs],
            "outputs": [value.name for value in outputs],
            "types": [(v.dtype and v.dtype.numpy().name, static_shape(v) or ()) for v in outputs],
            "nodes": list(map(self._node, nodes)),
        }

    def _node(self, node: ir.Node) -> dict[str, Any]:
        if obstacle := self._obstacle(node):
            raise UnsupportedError(str(node.name), op_of(node), obstacle)
        attributes = {name: self._attribute(node, given) for name, given in node.attributes.items()}
        if op_of(node) == "Cast":
            attributes["dtype"] = ir.DataType(attributes["to"]).numpy().name
        if placed := node.meta.get("check"):
            attributes = asdict(placed.check)
        return {
            "op": "Check" if placed else op_of(node),
            "name": node.name,
            "inputs": [value and value.name for value in node.inputs],
            "outputs": [value.name for value in node.outputs],
            "attributes": attributes,
        }

    def _attribute(self, node: ir.Node, given: ir.Attr) -> Any:
        if given.type == ir.AttributeType.GRAPH:
            return self.graph(given.value.inputs, given.value, given.value.outputs)
        if given.type == ir.AttributeType.TENSOR:
            self.constants[name := f"{node.outputs[0].name}/{given.name}"] = given.value.numpy()
            return name
        return given.value

    def _obstacle(self, node: ir.Node) -> str | None:
        op, cut = op_of(node), "--outputs can cut the model before it."
        if node.domain != "":
            return why_unknown(node)
        for value in filter(is_used, node.outputs):
            if (
                value.dtype is not None and value.dtype.numpy().isbuiltin != 1
            ) or value.dtype == ir.DataType.STRING:
                return f"'{value.name}' has the type {value.type}, which does not compile."
            if (
                value.is_graph_output()
                and node.graph is not None
                and isinstance(value.type, ir.OptionalType)
            ):
                return "it gives an optional value."
        attributes = [
            n for n, ok in _LIMITS.get(op, {}).items() if attribute(node, n) not in (None, *ok)
        ]
        if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
            attributes.append("tf_crop_and_resize")
        interpolates_integers = (
            attribute(node, "mode", "nearest") != "nearest"
            and op in ("Resize", "Upsample")
            and not (node.outputs[0].dtype or ir.DataType.FLOAT).is_floating_point()
        )
        is_beyond = (op == "Scan" and self.opset < 9) or (
            op == "MaxPool" and any(map(is_used, node.outputs[1:]))
        )
        if op not in OPERATORS or attributes or is_beyond or interpolates_integers:
            what = f"its {attributes[0]}" if attributes else "it"
            return f"{what} is not implemented for shapes that depend on the data. {cut}"
        return None
