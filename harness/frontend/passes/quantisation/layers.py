"""Quantised layers as layers of whole numbers, with their scales behind them.

A kernel that finds whole numbers on both sides sums them in int32. Any other is right too.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from harness.frontend.analysis.quantisation import DEQUANTISE, QUANTISE
from harness.frontend.passes.quantisation.constants import dequantised
from harness.frontend.passes.quantisation.pairs import (
    BYTES,
    FLOAT,
    broadcasting,
    builder,
    parameters_of,
    widens,
    zero_point,
)
from harness.ops.builder import Builder
from harness.ops.graph import Editor, all_nodes, consumers, reachable
from harness.ops.nodes import attribute, constant_of, is_constant, operand, operands, static_shape
from harness.ops.registry import Trait, has, op_of


@dataclass(frozen=True)
class IntegerLayer:
    """`scales` are one, or one for each position on the weights' `axis`."""

    node: ir.Node
    source: ir.Node
    codes: np.ndarray
    zero: np.ndarray
    scales: np.ndarray
    axis: int

    @cached_property
    def weights(self) -> np.ndarray:
        return self.codes.astype(np.float32) - self.zero

    def by_channel(self, values: Any) -> np.ndarray:
        """Shaped to broadcast over the result."""
        pixels = self.weights.ndim - 2 if "Conv" in op_of(self.node) else 0
        return np.asarray(values, np.float32).reshape(
            (-1, *[1] * pixels) if np.size(values) > 1 else ()
        )

    def rewritten(self, g: Builder, x: ir.Value, weights: ir.Value, **attributes: Any) -> ir.Value:
        """The layer with no bias."""
        kept = {name: given for name, given in g.attributes().items() if name not in attributes}
        return g.op(op_of(self.node), x, weights, **kept, **attributes)

    def bias(self, g: Builder) -> Any:
        """An array if it is constant, and shaped to broadcast."""
        if (value := operand(self.node, 2)) is None:
            return None
        source, data = value.producer(), constant_of(value)
        if source and op_of(source) == DEQUANTISE and all(map(is_constant, operands(source))):
            data = dequantised(source)
        if op_of(self.node) == "Gemm":
            return value if data is None else data
        return (
            g.reshape(value, -1, *[1] * (self.weights.ndim - 2))
            if data is None
            else self.by_channel(data)
        )


def integer_layer(node: ir.Node) -> IntegerLayer | None:
    """If it takes bytes with one scale, and constant weights with a scale for each output."""
    if not has(node, Trait.MATMUL) or node.outputs[0].dtype != FLOAT:
        return None
    source, given = (value.producer() for value in operands(node)[:2])
    if not (source and given and op_of(source) == op_of(given) == DEQUANTISE):
        return None
    if operands(source)[0].dtype not in BYTES or not all(map(is_constant, operands(given))):
        return None
    if any(static_shape(x) not in ((), (1,)) for x in operands(source)[1:]):
        return None
    kind, codes = operands(given)[0].dtype, np.asarray(constant_of(given.inputs[0]))
    if (
        kind is None
        or not kind.is_integer()
        or kind.bitwidth > 8
        or codes.ndim < 2
        or not codes.size
    ):
        return None
    if attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1:
        return None
    axes = {"Conv": 0, "ConvTranspose": 1, "Gemm": 1 - attribute(node, "transB", 0)}
    axis, scales = axes.get(op_of(node), codes.ndim - 1), np.asarray(constant_of(given.inputs[1]))
    if scales.size > 1 and (
        attribute(given, "block_size", 0)
        or attribute(given, "axis", 1) % codes.ndim != axis
        or (op_of(node) == "ConvTranspose" and attribute(node, "group", 1) > 1)
    ):
        return None
    zero = np.asarray(broadcasting(given, zero_point(given)))
    return IntegerLayer(node, source, codes, zero, scales.astype(np.float32).ravel(), axis)


def takes_narrow(node: ir.Node) -> bool:
    """Whether it is a layer that reads its first operand as that is stored."""
    source = operands(node)[0].producer() if has(node, Trait.MATMUL) else None
    is_cast = source and widens(source) and op_of(source) == "Cast"
    return is_constant(node.inputs[1]) if is_cast else integer_layer(node) is not None


def to_whole_numbers(model: ir.Model, editor: Editor) -> None:
    centred: dict[tuple[ir.Node, Any], ir.Value] = {}
    for layer in list(filter(None, map(integer_layer, all_nodes(model)))):
        g, source = builder(layer.node, editor), layer.source
        if (key := (source, layer.node.graph)) not in centred:
            centred[key] = g.op(DEQUANTISE, source.inputs[0], np.float32(1), operand(source, 2))
        sums = layer.rewritten(g, centred[key], g.constant(layer.weights))
        editor.replace(layer.node, [result := _scaled(g, layer, sums)])
        if producer := result.producer():
            _multiply_in_place_of_dividing(producer, editor)


def _scaled(g: Builder, layer: IntegerLayer, sums: ir.Value) -> ir.Value:
    """Before a QuantizeLinear, this is QLinearConv's own formula."""
    scale, bias = constant_of(layer.source.inputs[1]), layer.bias(g)
    if scale is None:
        result = g.op(
            "Mul", sums, g.op("Mul", layer.source.inputs[1], layer.by_channel(layer.scales))
        )
        return result if bias is None else g.op("Add", result, bias)
    units = layer.by_channel(scale.astype(np.float32).ravel() * layer.scales)
    if isinstance(bias, np.ndarray):
        with np.errstate(all="ignore"):
            steps = np.rint(bias / units)
        if np.array_equal(steps * units, bias):
            sums, bias = g.op("Add", sums, steps), None
    if not isinstance(bias, ir.Value) and (after := _quantiser_behind(layer.node)):
        divisor = np.asarray(constant_of(after.inputs[1])).reshape(())
        after.replace_input_with(1, g.constant(np.float32(1)))
        units, bias = units / divisor, None if bias is None else bias / divisor
    result = sums if np.all(units == 1) else g.op("Mul", sums, units)
    return result if bias is None else g.op("Add", result, bias)


def _quantiser_behind(node: ir.Node) -> ir.Node | None:
    """The only reader of its result, perhaps through a Relu, which commutes with a scale."""
    users = node.outputs[0].consumers()
    if len(users) != 1 or node.outputs[0].is_graph_output():
        return None
    if op_of(users[0]) == "Relu":
        return _quantiser_behind(users[0])
    return users[0] if op_of(users[0]) == QUANTISE and parameters_of(users[0]) else None


def _multiply_in_place_of_dividing(start: ir.Node, editor: Editor) -> None:
    """In an epilogue, a division costs as much as all the rest. Its last bit is no more certain
    than that of the arithmetic before it."""
    traits = Trait.ELEMENTWISE | Trait.QUANTISES | Trait.DEQUANTISES
    behind = reachable([start], consumers, lambda node: has(node, traits))
    for node in sorted(behind, key=lambda node: str(node.name)):
        given, source = parameters_of(node), operands(node)[0].producer()
        if op_of(node) == QUANTISE and given and given.scale != 1 and not widens(source):
            g = builder(node, editor)
            node.replace_input_with(0, g.op("Mul", g[0], 1 / given.scale))
            node.replace_input_with(1, g.constant(np.float32(1)))
