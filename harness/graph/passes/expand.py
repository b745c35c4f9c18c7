"""Nodes that stand for a graph: short loops, and operators that ONNX defines as functions.

Each rule puts that graph's nodes before the node and returns their results, or returns None.
"""

from collections.abc import Callable, Sequence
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
    reads,
    static_shape,
)
from harness.graph.passes import sequences
from harness.graph.passes.splice import Results, Splicer

# These have functions too, but a converter of their own is faster, or exact where the body is not.
CONVERTED = frozenset(
    "CastLike Celu Clip Elu Gelu GreaterOrEqual GroupNormalization HardSigmoid HardSwish "
    "LayerNormalization LeakyRelu LessOrEqual LogSoftmax MeanVarianceNormalization Mish PRelu "
    "RMSNormalization Range ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare Relu "
    "Selu Shrink Softmax Softplus Softsign Swish ThresholdedRelu".split()
)


def expand(node: ir.Node, editor: Editor) -> tuple[list[ir.Node], Results] | None:
    """The new nodes, and the values that replace the node's outputs."""
    splicer, rule = Splicer(node, editor), _RULES.get(node.op_type)
    results = (rule and rule(splicer)) or _function(splicer)
    return None if results is None else (splicer.nodes, results)


def _function(splicer: Splicer) -> Results | None:
    node, op, opset = splicer.node, splicer.node.op_type, splicer.opset
    if op in CONVERTED or not onnx.defs.has(op, opset):
        return None
    schema: Any = onnx.defs.get_schema(op, opset)
    if not (schema.has_function or schema.has_context_dependent_function):
        return None
    inputs = list(dict.fromkeys(reads(node)))
    if not all(value.type for value in inputs):
        return None
    outputs = [onnx.helper.make_empty_tensor_value_info(v.name) for v in node.outputs if v.name]
    typed = list(map(ir.serde.serialize_value, inputs))
    graph = onnx.helper.make_graph([ir.serde.serialize_node(node)], op, typed, outputs)
    alone = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
    try:
        inlined = onnx.inliner.inline_selected_functions(
            alone, [("", op)], inline_schema_functions=True
        )
    except (RuntimeError, ValueError, onnx.checker.ValidationError):
        return None
    if any(inner.op_type == op for inner in inlined.graph.node):
        return None
    results = iter(splicer.call(ir.from_proto(inlined).graph, inputs))
    return [next(results) if value.name else None for value in node.outputs]


def _loop(splicer: Splicer) -> Results | None:
    node, body = splicer.node, attribute(splicer.node, "body")
    count, condition = constant_of(operand(node, 0)), operand(node, 1)
    starts = np.True_ if condition is None else constant_of(condition)
    carried, rows = [value for value in node.inputs[2:] if value], []
    never_runs = (starts is not None and not starts) or (count is not None and count.item() <= 0)
    if never_runs and len(carried) == len(node.outputs):
        return [*carried]
    if count is None or not starts or not always_continues(body):
        return None
    if not splicer.may_unroll(count.item(), body):
        return None
    for step in range(count.item()):
        fixed = [splicer.integers(step), splicer.constant(np.True_)]
        _, *results = splicer.call(body, fixed + carried)
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return [*carried, *(splicer.stack(column, 0) for column in zip(*rows, strict=True))]


def always_continues(body: ir.Graph) -> bool:
    condition = body.outputs[0]
    while (source := condition.producer()) and source.op_type == "Identity":
        condition = operands(source)[0]
    return condition is body.inputs[1] or bool(constant_of(condition))


def _scan(splicer: Splicer) -> Results | None:
    if splicer.opset < 9:
        return _batched_scan(splicer)
    node, inputs = splicer.node, operands(splicer.node)
    state = len(inputs) - attribute(node, "num_scan_inputs")

    def ways(side: str, count: int) -> list[tuple[int, int]]:
        lists = (attribute(node, f"scan_{side}_{w}", [0] * count) for w in ("axes", "directions"))
        return list(zip(*lists, strict=True))

    reading, shape = ways("input", len(inputs) - state), static_shape(inputs[state])
    if shape is None or not splicer.may_unroll(shape[reading[0][0]], attribute(node, "body")):
        return None
    carried, columns = _scan_steps(splicer, inputs, reading, shape[reading[0][0]])
    writing = zip(columns, ways("output", len(columns)), strict=True)
    stacks = (splicer.stack(x[:: -1 if back else 1], axis) for x, (axis, back) in writing)
    return [*carried, *stacks]


def _batched_scan(splicer: Splicer) -> Results | None:
    """In opset 8 every tensor has a batch axis, and each item may have a length of its own."""
    node, given = splicer.node, splicer.node.inputs[0]
    inputs = [value for value in node.inputs[1:] if value]
    count, shape = attribute(node, "num_scan_inputs"), static_shape(inputs[-1])
    if shape is None:
        return None
    batch, steps = shape[:2]
    lengths = np.full(batch, steps) if given is None else constant_of(given)
    if lengths is None or lengths.shape != (batch,) or not all((lengths > 0) & (lengths <= steps)):
        return None
    if not batch or not all(splicer.may_unroll(int(n), attribute(node, "body")) for n in lengths):
        return None
    reading, items = [(0, back) for back in attribute(node, "directions", [0] * count)], []
    for index, length in enumerate(lengths.tolist()):
        own = [splicer.pick(value, 0, index) for value in inputs]
        carried, columns = _scan_steps(splicer, own, reading, length)
        padded = ([*x, *_zeros_like(splicer, x[0], steps - length)] for x in columns)
        items.append([*carried, *(splicer.stack(column, 0) for column in padded)])
    return [splicer.stack(column, 0) for column in zip(*items, strict=True)]


def _scan_steps(
    splicer: Splicer, inputs: list[ir.Value], reading: Sequence[tuple[int, int]], steps: int
) -> tuple[list[ir.Value], list[tuple[ir.Value, ...]]]:
    """The last states, and each scanned output step by step. `reading` has axes and directions."""
    state, rows = len(inputs) - len(reading), []
    carried = inputs[:state]
    for step in range(steps):
        items = [
            splicer.pick(x, axis, steps - 1 - step if back else step)
            for x, (axis, back) in zip(inputs[state:], reading, strict=True)
        ]
        results = splicer.call(attribute(splicer.node, "body"), carried + items)
        carried = results[:state]
        rows.append(results[state:])
    return carried, list(zip(*rows, strict=True))


def _zeros_like(splicer: Splicer, x: ir.Value, count: int) -> list[ir.Value]:
    assert x.dtype is not None
    zero = splicer.constant(np.zeros((), x.dtype.numpy()))
    return [splicer.add("Expand", [zero, splicer.add("Shape", [x])])] * count


_RULES: dict[str, Callable[[Splicer], Results | None]] = {
    "Loop": _loop,
    "Scan": _scan,
    **sequences.RULES,
}
