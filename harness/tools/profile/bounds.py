"""The largest shapes that a graph can take.

Each size that depends on the data is set to its bound, and shape arithmetic is computed on from
there. A result that would shrink as such a size grows has no bound by this method, and stays
unknown.
"""

import math
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from harness.errors import InputError
from harness.frontend.ort import evaluate_node
from harness.ops.decompositions.loops import always_continues
from harness.ops.graph import subgraphs
from harness.ops.nodes import attribute, constant_of, is_constant, operand, operands, static_shape
from harness.ops.registry import op_of
from harness.ops.shapes import infer_outputs

Dims = list[int | None]
_LARGEST_TRACKED, _ENDLESS = 64, 2**31 - 1
# The operand that each of these falls with.
_FALLS_WITH = {"Sub": 1, "Div": 1, "Mod": 1, "Neg": 0, "Reciprocal": 0}


def dims_of(value: ir.Value | None) -> Dims | None:
    if value is None or value.shape is None:
        return None
    return [size if isinstance(size, int) else None for size in value.shape]


class Bounds:
    """Changes the shapes in the graph. `limits` are the user's, by node or tensor name.

    `trips` has the fewest and the most iterations of each loop, and `sizes` the bound of each node
    that makes a size from its data. None is no bound.
    """

    def __init__(self, graph: ir.Graph, opset: int, limits: Mapping[str, int]) -> None:
        self._opset, self._limits, self._varying = opset, limits, set[ir.Value]()
        self.trips: dict[ir.Node, tuple[int, int | None]] = {}
        self.sizes: dict[str, int | None] = {}
        for value in graph.inputs:
            self._limit_value(value)
        self._walk(graph)

    def _walk(self, graph: ir.Graph) -> None:
        for node in graph:
            before = list(map(dims_of, node.outputs))
            is_static = all(static_shape(value) is not None for value in node.outputs)
            if subgraphs(node):
                self._control_flow(node)
            elif not is_static and node.domain == "":
                self._infer(node)
            if not is_static:
                self._limit_shapes(node, before)
                self._varying.update(node.outputs)
            if node.domain == "" and not subgraphs(node):
                self._compute(node)
            for value in node.outputs:
                self._limit_value(value)

    def _infer(self, node: ir.Node) -> None:
        # Sizes at their bounds need not fit one another.
        with suppress(InputError):
            infer_outputs(node, self._opset)
        given = static_shape(node.inputs[0]) if node.inputs else None
        if given is None or static_shape(node.outputs[0]) is not None:
            return
        shapes = _largest_results(node, given)
        for value, shape in zip(node.outputs, shapes, strict=False):
            value.shape = ir.Shape(shape)
        if all(static_shape(value) is not None for value in operands(node)):
            self.sizes[str(node.name)] = None

    def _limit_shapes(self, node: ir.Node, before: list[Dims | None]) -> None:
        names = map(str, (node.name, *(value.name for value in node.outputs)))
        limit = min((self._limits[name] for name in names if name in self._limits), default=None)
        open_sizes: Dims = []
        for value, known in zip(node.outputs, before, strict=True):
            dims = dims_of(value) or known or []
            for axis, size in enumerate(known if known and len(known) == len(dims) else dims):
                if size is None:
                    bounds = [n for n in (dims[axis], limit) if n is not None]
                    dims[axis] = min(bounds, default=None)
                    open_sizes.append(dims[axis])
            value.shape = ir.Shape(dims) if dims else value.shape
        if node not in self.trips and (node.name in self.sizes or limit is not None):
            self.sizes[str(node.name)] = open_sizes[0] if open_sizes else None

    def _limit_value(self, value: ir.Value) -> None:
        shape, limit = static_shape(value), self._limits.get(str(value.name))
        is_count = value.dtype is not None and value.dtype.is_integer() and shape in ((), (1,))
        if limit is not None and is_count and value.dtype is not None:
            known = constant_of(value)
            least = limit if known is None else min(limit, known.item())
            value.const_value = ir.Tensor(np.full(shape or (), least, value.dtype.numpy()))
            self._varying.add(value)

    def _compute(self, node: ir.Node) -> None:
        inputs, result = operands(node), node.outputs[0]
        if not self._varying.intersection(inputs):
            return
        size, falling = static_shape(result), _FALLS_WITH.get(op_of(node))
        results: list[np.ndarray | None] | None = None
        if op_of(node) in ("Shape", "Size") and (shape := static_shape(inputs[0])) is not None:
            sizes = np.array(shape[attribute(node, "start") : attribute(node, "end")], np.int64)
            results = [sizes if op_of(node) == "Shape" else np.asarray(sizes.prod())]
        elif all(map(is_constant, inputs)) and size is not None:
            falls = falling is not None and inputs[falling] in self._varying
            if math.prod(size) <= _LARGEST_TRACKED and not falls:
                results = evaluate_node(node, self._opset)
        for value, array in zip(node.outputs, results or (), strict=False):
            value.const_value = None if array is None else ir.Tensor(array, name=value.name)
            self._varying.add(value)

    def _control_flow(self, node: ir.Node) -> None:
        if op_of(node) in ("Loop", "Scan"):
            self._loop(node, attribute(node, "body"))
            return
        for body in subgraphs(node):
            self._walk(body)
        for index, value in enumerate(node.outputs if op_of(node) == "If" else ()):
            first, second = (static_shape(body.outputs[index]) for body in subgraphs(node))
            if first is not None and second is not None and len(first) == len(second):
                value.shape = ir.Shape(list(map(max, first, second)))

    def _loop(self, node: ir.Node, body: ir.Graph) -> None:
        is_loop = op_of(node) == "Loop"
        skipped, scanned = 2 * is_loop, attribute(node, "num_scan_inputs", 0)
        carried = list(zip(node.inputs, body.inputs, strict=False))[skipped:]
        carried, rows = carried[: len(carried) - scanned], carried[len(carried) - scanned :]
        most, is_exact = self._iterations(node, body)
        self.trips[node] = (most if is_exact and most else 0), most
        if not is_exact:
            self.sizes[str(node.name)] = most
        axes = attribute(node, "scan_input_axes", [0] * scanned)
        for (given, parameter), axis in zip(rows, axes, strict=True):
            if (dims := dims_of(given)) is not None:
                dims.pop(axis)
                parameter.shape = ir.Shape(dims)
        for parameter in body.inputs[:skipped]:
            parameter.shape = ir.Shape([])
        for given, parameter in carried:
            parameter.shape = given.shape if given else None
        results = body.outputs[is_loop:]
        # A shape that an iteration changes has no bound, and the others are inferred without it.
        unknown = [
            v for inner in body.all_nodes() for v in inner.outputs if static_shape(v) is None
        ]
        while True:
            self._walk(body)
            pairs = zip(carried, results, strict=False)
            changed = [p for (_, p), r in pairs if p.shape is not None and dims_of(p) != dims_of(r)]
            if not changed:
                break
            for value in (*changed, *unknown):
                value.shape, value.const_value = None, None
        for (_, parameter), value in zip(carried, node.outputs, strict=False):
            value.shape = parameter.shape
        count = len(carried)
        places = attribute(node, "scan_output_axes", [0] * (len(results) - count))
        for result, value, axis in zip(results[count:], node.outputs[count:], places, strict=False):
            if (dims := dims_of(result)) is not None:
                dims.insert(axis % (len(dims) + 1), most)
                value.shape = ir.Shape(dims)

    def _iterations(self, node: ir.Node, body: ir.Graph) -> tuple[int | None, bool]:
        if op_of(node) == "Scan":
            source = operands(node)[-attribute(node, "num_scan_inputs")]
            dims, axis = dims_of(source), attribute(node, "scan_input_axes", [0])[0]
            most, runs_out = dims[axis] if dims else None, True
        else:
            count, start = constant_of(source := operand(node, 0)), operand(node, 1)
            most = None if count is None or count.item() >= _ENDLESS else max(count.item(), 0)
            runs_out = start is None or (bool(constant_of(start)) and always_continues(body))
        if (limit := self._limits.get(str(node.name))) is not None:
            return (limit if most is None else min(limit, most)), False
        return most, runs_out and most is not None and source not in self._varying


def _largest_results(node: ir.Node, given: tuple[int, ...]) -> list[list[int]]:
    """For operators whose results are sized by the data, but by no more than their input."""
    size, axis = math.prod(given), attribute(node, "axis")
    match op_of(node):
        case "NonZero":
            return [[len(given), size]]
        case "Slice" | "TopK":
            return [list(given)] * len(node.outputs)
        case "Compress" | "Unique":
            length = size if axis is None else given[axis]
            return [[size] if axis is None else list(given), *[[length]] * 3]
        case "NonMaxSuppression" if scores := static_shape(node.inputs[1]):
            limit = constant_of(operand(node, 2))
            each = scores[2] if limit is None else min(scores[2], limit.item())
            return [[scores[0] * scores[1] * each * (operand(node, 2) is not None), 3]]
    return []
