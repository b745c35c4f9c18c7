"""Rewriting a static graph so that ONNX Runtime computes it with a build's rounding errors.

A rounded value is `x + sign * (round(x) - x)`, where each `sign` is a new input of the graph. With
every sign +1 this is true rounding. Other signs give other errors of the same size, as another
order of operations would. Equal values get equal errors, and exact ones, such as a mask's, none.
"""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from harness.ops.graph import Editor, all_nodes, opset, subgraphs
from harness.ops.nodes import attribute, is_constant, operands, static_shape
from harness.ops.registry import Trait, has, op_of
from harness.ops.widening import widen_attributes, widened

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
LARGEST_HALF = float(np.finfo(np.float16).max)
# Precision is counted in the bits that float32's 24 lose. Losing 6 stands for the error of another
# summation order, or of Winograd's method, which is tens of times that of one rounding.
_FP32_BITS, _FP16_BITS, _BF16_BITS = 6, 13, 16
_TERMS_PER_MMA = 16


def widen(model: ir.Model) -> set[ir.Node]:
    """Turn every FP16 tensor into float32. Returns the nodes that gave FP16."""
    halves = {node for node in all_nodes(model) if any(v.dtype == _HALF for v in node.outputs)}
    for node in halves:
        widen_attributes(node, _HALF)
    for graph in model.graphs():
        results = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *results):
            if value.dtype == _HALF:
                value.dtype = _FLOAT
                value.const_value = value.const_value and widened(value.const_value)
    return halves


def add_rounding(
    model: ir.Model, halves: Collection[ir.Node], fp16_sums: bool, in_bf16: Collection[ir.Node] = ()
) -> list[str]:
    """`halves` round to FP16, and other nodes in their last bits. Returns the signs' names."""
    rounder = _Rounder(model, fp16_sums)
    for node in list(all_nodes(model)):
        own = _FP16_BITS if node in halves else _FP32_BITS
        rounder.visit(node, _BF16_BITS if node in in_bf16 else own)
    return rounder.signs


class _Rounder:
    def __init__(self, model: ir.Model, fp16_sums: bool) -> None:
        self.model, self.editor, self.fp16_sums = model, Editor(model), fp16_sums
        self.signs: list[str] = []
        self._bits_lost: dict[ir.Value, int] = {}
        self._copies: dict[tuple[Any, ir.Value, int], ir.Value] = {}
        self._numbers: dict[float, ir.Value] = {}

    def visit(self, node: ir.Node, bits: int) -> None:
        floats = [value for value in operands(node) if value.dtype == _FLOAT]
        results = [value for value in node.outputs if value.dtype == _FLOAT]
        if has(node, Trait.RESIZES):
            floats = floats[:1]  # Its scales decide a shape.
        is_half = bits > _FP32_BITS
        if _is_exact(node):
            data = [v for v in floats if not is_constant(v) or static_shape(v) not in ((), (1,))]
            known = min((self._bits_lost.get(value, 0) for value in data), default=0)
            self._bits_lost |= dict.fromkeys(results, known)
            if is_half:
                self._round_results(node, results, bits)
        elif not subgraphs(node) and (results or has(node, Trait.QUANTISES)):
            # QLinear operators round within, so only their scales can be changed.
            rounds_constants = is_half or op_of(node).startswith("QLinear")
            coarse = max(bits, self._bits_lost_within(node, bits == _FP16_BITS))
            for index, value in enumerate(node.inputs):
                if value in floats and (rounds_constants or not is_constant(value)):
                    lost = coarse if index == 0 else bits
                    node.replace_input_with(index, self._rounded_operand(value, node, lost))
            self._round_results(node, results, coarse)

    def _bits_lost_within(self, node: ir.Node, is_half: bool) -> int:
        """A sum of n terms, rounded at each, has about sqrt(n) / 2 times one rounding's error."""
        if is_half and self.fp16_sums and has(node, Trait.MATMUL):
            return _FP16_BITS + round(math.log2(_terms(node) / _TERMS_PER_MMA) / 2) - 1
        if has(node, Trait.RESIZES) or op_of(node) in ("DFT", "STFT"):
            # These compute positions in float32, whose error grows with the axis.
            return max(static_shape(node.inputs[0]) or (1,)).bit_length() - 1
        return round(math.log2(_terms(node)) / 2)

    def _rounded_operand(self, value: ir.Value, user: ir.Node, bits: int) -> ir.Value:
        if self._bits_lost.get(value, 0) >= bits:
            return value
        if (key := (user.graph, value, bits)) not in self._copies:
            nodes = self._rounding(value, bits)
            # ONNX Runtime runs the first nodes of a graph as late as it can, so with a weight's
            # nodes there, it holds one rounded weight at a time.
            (self.model.graph[0] if is_constant(value) else user).prepend(nodes)
            self._copies[key] = nodes[-1].outputs[0]
        return self._copies[key]

    def _round_results(self, node: ir.Node, results: list[ir.Value], bits: int) -> None:
        for value in results:
            if value.name and self._bits_lost.get(value, 0) < bits:
                users, nodes = list(value.uses()), self._rounding(value, bits)
                node.append(nodes)
                for user, index in users:
                    user.replace_input_with(index, nodes[-1].outputs[0])
                assert node.graph is not None
                for index, output in enumerate(node.graph.outputs):
                    if output is value:
                        node.graph.outputs[index] = nodes[-1].outputs[0]

    def _rounding(self, value: ir.Value, bits: int) -> list[ir.Node]:
        nodes: list[ir.Node] = []

        def op(kind: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
            hint = f"rounding {len(self.signs)}/{len(nodes)}"
            nodes.append(self.editor.node(kind, inputs, hint, **attributes))
            return nodes[-1].outputs[0]

        # What lies beyond this, such as a mask's infinity, is left as it is.
        most = LARGEST_HALF if bits == _FP16_BITS else 2.0**100
        if opset(self.model) < 11:
            finite = op("Clip", value, min=-most, max=most)
        else:
            finite = op("Clip", value, self._number(-most), self._number(most))
        if bits == _FP16_BITS:
            rounded = op("Cast", op("Cast", finite, to=int(_HALF)), to=int(_FLOAT))
        else:  # Veltkamp's splitting.
            scaled = op("Mul", finite, self._number(2.0**bits + 1))
            rounded = op("Sub", scaled, op("Sub", scaled, finite))
        sign = ir.val(self.editor.fresh_name(f"sign {len(self.signs)}"), _FLOAT, ir.Shape(()))
        result = op("Add", value, op("Mul", op("Sub", rounded, finite), sign))
        result.dtype, result.shape, self._bits_lost[result] = _FLOAT, value.shape, bits
        self.model.graph.inputs.append(sign)
        self.signs.append(str(sign.name))
        return nodes

    def _number(self, number: float) -> ir.Value:
        if number not in self._numbers:
            self._numbers[number] = self.editor.constant("number", np.array(number, np.float32))
        return self._numbers[number]


def _is_exact(node: ir.Node) -> bool:
    is_nearest = has(node, Trait.RESIZES) and attribute(node, "mode", "nearest") == "nearest"
    is_weight = op_of(node) == "DequantizeLinear" and all(map(is_constant, operands(node)))
    return has(node, Trait.EXACT) or is_nearest or is_weight


def _terms(node: ir.Node) -> float:
    """How many terms each result sums, as far as the shapes say."""
    first, second = map(static_shape, (*node.inputs, None, None)[:2])
    result = static_shape(node.outputs[0])
    if op_of(node) in ("Conv", "ConvTranspose") and second:
        count = math.prod(second) / max(second[op_of(node) == "ConvTranspose"], 1)
    elif not first or result is None:
        count = 1
    elif has(node, Trait.MATMUL):
        count = first[0 if attribute(node, "transA", 0) else -1]
    elif has(node, Trait.SOFTMAX | Trait.NORMALISES) or op_of(node) == "CumSum":
        count = math.prod(first[1:]) if len(first) > 3 else max(first)
    else:
        count = math.prod(first) / max(math.prod(result), 1)
    return max(count, 1)
