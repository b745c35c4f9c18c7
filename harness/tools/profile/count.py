"""Each node's work, from its shapes."""

import ast
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from harness.ops.cost import attributes_of, macs_of, other_flops_of
from harness.ops.dtypes import byte_size
from harness.ops.graph import all_nodes, subgraphs
from harness.ops.nodes import is_constant, is_used, numeric_type, operands, static_shape
from harness.ops.registry import Trait, has, op_of
from harness.support.options import Shape, format_shape
from harness.tools.profile.bounds import Bounds, dims_of
from harness.tools.profile.results import NodeCost
from harness.tools.profile.trace import Call

Span = tuple[int, int | None]
_NO_BOUND, _UNKNOWN = "no bound", "unknown operator"


class _Work(NamedTuple):
    macs: int | None
    other_flops: int | None
    bytes: int | None


def _product(a: int | None, b: int | None) -> int | None:
    return 0 if 0 in (a, b) else None if a is None or b is None else a * b


def _total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


class Tally:
    """Bounds the model's shapes, and counts. `calls` are traced runs of the nodes in `traced`."""

    def __init__(
        self,
        model: ir.Model,
        limits: Mapping[str, int],
        calls: Mapping[str, list[Call]],
        traced: set[ir.Node],
    ) -> None:
        self._calls, self._counted = calls, set[ir.Value]()
        self._static = {node for node in all_nodes(model) if None not in _shapes(node)}
        self.bounds, self.rows = (
            Bounds(model.graph, model.opset_imports[""], limits),
            list[NodeCost](),
        )
        spans = [self._node(node, (1, 1), node in traced) for node in model.graph]
        self.macs_range = _sum(spans)

    def _node(self, node: ir.Node, runs: Span, is_traced: bool) -> Span:
        """Adds its row and those within it. Returns the least and the most MACs of them all."""
        values = [*operands(node), *_results(node)]
        shapes = [
            format_shape("?" if n is None else n for n in d)
            if (d := dims_of(v)) is not None
            else "?"
            for v in values
        ]
        calls = self._calls.get(str(node.name), []) if is_traced else []
        is_exact, note = node in self._static, ""
        if calls and not is_exact and not subgraphs(node):
            each = [_work(node, inputs, outputs) for inputs, outputs in calls]
            work, is_exact = _Work(*map(_total, zip(*each, strict=True))), True
            shapes = [*map(format_shape, calls[0][0]), *map(format_shape, calls[0][1])]
        else:
            once = _work(
                node, *(list(map(static_shape, side)) for side in (operands(node), _results(node)))
            )
            work = _Work(*(_product(count, runs[1]) for count in once))
        least = 0 if not is_exact or runs[0] == 0 else (work.macs or 0) * runs[0] // (runs[1] or 1)
        if node.domain != "":
            work, note = _Work(None, None, None), _UNKNOWN
        elif None in work:
            note = _NO_BOUND
        elif (not is_exact and any(work)) or runs[0] != runs[1]:
            note = "at most"
        count = len(operands(node))
        self.rows.append(
            NodeCost(
                *(str(node.name), node.op_type, _module(node), shapes[:count], shapes[count:]),
                macs=work.macs,
                least_macs=least,
                other_flops=work.other_flops,
                params=self._parameters(node),
                bytes=work.bytes,
                note=note,
            )
        )
        bodies = [self._body(node, body, runs, is_traced) for body in subgraphs(node)]
        if op_of(node) == "If" and not is_traced:
            lows, highs = zip(*bodies, strict=True)
            return min(lows), None if None in highs else max(highs)
        return _sum([(least, 0 if note == _UNKNOWN else work.macs), *bodies])

    def _body(self, node: ir.Node, body: ir.Graph, runs: Span, is_traced: bool) -> Span:
        if is_traced:
            count = max((len(self._calls.get(str(inner.name), ())) for inner in body), default=0)
            return _sum([self._node(inner, (count, count), True) for inner in body])
        fewest, most = self.bounds.trips.get(node, (1, 1))
        first, own = len(self.rows), (runs[0] * fewest, _product(runs[1], most))
        span = _sum([self._node(inner, own, False) for inner in body])
        for index in range(first, len(self.rows) if op_of(node) == "If" else 0):
            row = self.rows[index]
            self.rows[index] = replace(row, least_macs=0, note=row.note or "in a branch")
        return span

    def _parameters(self, node: ir.Node) -> int:
        """A shared weight counts for its first user. Sizes and indices are no parameters."""
        fresh = {v for v in operands(node) if v.is_initializer()} - self._counted
        self._counted |= fresh
        kept = (v for v in fresh if v.dtype not in (ir.DataType.INT64, ir.DataType.BOOL))
        return sum(math.prod(static_shape(value) or ()) for value in kept)


def _sum(spans: Sequence[Span]) -> Span:
    return sum(low for low, _ in spans), _total([high for _, high in spans])


def _results(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.outputs if value.name or is_used(value)]


def _shapes(node: ir.Node) -> list[Shape | None]:
    return list(map(static_shape, (*operands(node), *_results(node))))


def _work(node: ir.Node, inputs: Sequence[Shape | None], outputs: Sequence[Shape | None]) -> _Work:
    op = op_of(node)
    if has(node, Trait.READS_SHAPE) or subgraphs(node):
        return _Work(0, 0, 0)
    known = [shape for shape in (*inputs, *outputs) if shape is not None]
    if len(known) < len(inputs) + len(outputs) or not outputs:
        return _Work(None if has(node, Trait.HAS_MACS) else 0, None, None)
    attributes, sizes = attributes_of(node), list(map(math.prod, known))
    if has(node, Trait.GATHERS) or op == "Slice":
        sizes[0] = sizes[len(inputs)]
    values = zip(sizes, (*operands(node), *_results(node)), strict=False)
    moved = sum(byte_size(numeric_type(v) or "float32", [size]) for size, v in values)
    before, after = known[: len(inputs)], known[len(inputs) :]
    return _Work(
        macs_of(op, before, after[0], attributes),
        other_flops_of(op, before, after, attributes),
        moved,
    )


def _module(node: ir.Node) -> str:
    """PyTorch's older exporter writes the path into the name, and its newer one beside it."""
    if op_of(node) == "DequantizeLinear" and is_constant(node.inputs[0]):
        node = next(iter(node.outputs[0].consumers()), node)  # Weights belong to their layer.
    with suppress(KeyError, ValueError, SyntaxError, IndexError, TypeError, AttributeError):
        scopes = ast.literal_eval(node.metadata_props["pkg.torch.onnx.name_scopes"])
        return str(scopes[-2].replace(".", "/"))
    return str(node.name).removesuffix("/alias").strip("/").rpartition("/")[0]
