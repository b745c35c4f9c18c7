"""Which values an integer input may safely take, judged by the nodes that it reaches."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from harness.graph.analysis.checks import checked_operand, required_check
from harness.graph.edit import attribute, constant_of, operands

# The first operand's values reach the result unchanged.
_MOVES = frozenset(
    "Cast Expand Flatten Gather GatherElements GatherND Identity Reshape Slice Split Squeeze Tile "
    "Transpose Unsqueeze".split()
)
_COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
# These take any number in every operand, and the next ones in their first.
_ARITHMETIC = _COMPARISONS | frozenset(
    "Abs Add BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Clip Concat Div Einsum MatMul Max Min Mod "
    "Mul Neg Relu Scatter ScatterElements ScatterND Sign Sub Sum Where".split()
)
_OF_FIRST_OPERAND = _MOVES | frozenset(
    "ArgMax ArgMin CumSum DequantizeLinear Pad ReduceMax ReduceMean ReduceMin ReduceSum TopK "
    "Trilu Unique".split()
)
_SCATTERS = frozenset({"Scatter", "ScatterElements", "ScatterND", "MaxUnpool"})


@dataclass
class IntegerUse:
    """`low` and `high` are inclusive, with one element or one for each place on the last axis.

    `distinct_along` is set for a scatter's indices, whose repeats have no defined order.
    `is_delicate` is for a mask, a size, or anything else that another number may make invalid.
    """

    low: np.ndarray | None = None
    high: np.ndarray | None = None
    distinct_along: int | None = None
    forbidden: set[int] = field(default_factory=set)
    compared_with: np.ndarray | None = None
    becomes_float: bool = False
    is_delicate: bool = False

    def narrow(self, low: np.ndarray, high: np.ndarray) -> None:
        if self.low is not None and self.high is not None:
            if high.size != self.high.size:
                low, high = low.max(keepdims=True), high.min(keepdims=True)
            low, high = np.maximum(low, self.low), np.minimum(high, self.high)
        self.low, self.high = low, high


def integer_use(value: ir.Value) -> IntegerUse:
    use = IntegerUse(is_delicate="mask" in str(value.name).lower())
    for node, index, offset in _uses(value):
        if index != checked_operand(node):
            _note_arithmetic(use, node, index, offset)
        elif node.op_type in ("Div", "Mod"):
            use.forbidden.add(-(offset or 0))
        elif offset is None or (limits := _index_limits(node)) is None:
            use.is_delicate = True
        else:
            use.narrow(limits[0] - offset, limits[1] - offset)
            if node.op_type in _SCATTERS:
                use.distinct_along = attribute(node, "axis", 0)
    return use


def _note_arithmetic(use: IntegerUse, node: ir.Node, index: int, offset: int | None) -> None:
    op, result = node.op_type, node.outputs[0].dtype
    constant = next((c for c in map(constant_of, operands(node)) if c is not None), None)
    if op == "Cast" and result == ir.DataType.BOOL:
        use.is_delicate |= offset == 0
    elif op == "Cast":
        use.becomes_float |= result is None or result.is_floating_point()
    elif op == "Sub" and offset == 0 and constant is not None and np.all(constant == 1):
        use.is_delicate |= index == 1 or use.becomes_float  # As in `(1 - mask) * -10000`.
    elif op in _COMPARISONS and offset is not None and constant is not None and constant.size:
        use.compared_with = np.nan_to_num(constant - float(offset)).clip(-(2**30), 2**30)
    elif op not in _ARITHMETIC | {"Shape", "Size"} and _holds_integers(node.inputs[index]):
        use.is_delicate |= index > 0 or op not in _OF_FIRST_OPERAND


def _index_limits(node: ir.Node) -> tuple[np.ndarray, np.ndarray] | None:
    """Negative indices and empty sequences are left out: not every target takes them."""
    if required := required_check(node):
        high = np.array(required.check.high)
        return np.full(high.shape, int(required.check.kind == "length")), high
    table = operands(node)[0].shape if node.op_type in ("Gather", "GatherElements") else None
    rows = table[attribute(node, "axis", 0)] if table else None
    return (np.array([0]), np.array([rows - 1])) if isinstance(rows, int) else None


def _holds_integers(value: ir.Value | None) -> bool:
    return value is not None and (value.dtype is None or value.dtype.is_integer())


def _uses(start: ir.Value) -> Iterator[tuple[ir.Node, int, int | None]]:
    """Each node that the values reach, the operand, and the constant that has been added to them
    on the way. That is None after any other arithmetic."""
    seen: set[ir.Value] = set()
    pending: list[tuple[ir.Value, int | None]] = [(start, 0)]
    while pending:
        value, offset = pending.pop()
        for node, index in value.uses():
            yield node, index, offset
            if node.op_type in ("Shape", "Size") or (index > 0 and node.op_type in _MOVES):
                continue
            after = _offset_after(node, index, offset)
            for result in node.outputs:
                if result not in seen and (_holds_integers(result) or after == 0):
                    seen.add(result)
                    pending.append((result, after))


def _offset_after(node: ir.Node, index: int, offset: int | None) -> int | None:
    if node.op_type in _MOVES | {"Concat"}:
        return offset
    if offset is not None and (node.op_type == "Add" or (node.op_type, index) == ("Sub", 0)):
        other = constant_of(node.inputs[1 - index])
        if other is not None and other.size == 1 and other.dtype.kind in "iu":
            return offset + other.item() * (1 if node.op_type == "Add" else -1)
    return None
