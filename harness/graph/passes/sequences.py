"""Sequences of known length, and optional values, as plain tensors.

Only the nodes that read tensors out of one are rewritten. Those that build it are then unused.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from harness.graph.edit import attribute, constant_of, operand, operands, static_shape, subgraphs
from harness.graph.passes.splice import MOST_UNROLLED_NODES, Results, Splicer


class _Part(NamedTuple):
    """A result of SplitToSequence. It gets a node only if something reads it."""

    source: ir.Value
    axis: int
    start: int
    stop: int
    keeps_axis: bool


Element = ir.Value | _Part


def _elements(sequence: ir.Value | None) -> list[Element] | None:
    """None where its length, or the position of an insertion or an erasure, is not known."""
    edits, source = [], None if sequence is None else sequence.producer()
    while source is not None and source.op_type in ("Identity", "SequenceErase", "SequenceInsert"):
        edits.append(source)
        source = operands(source)[0].producer()
    elements: list[Element] | None = None
    if source is not None and source.op_type in ("SequenceConstruct", "SequenceEmpty"):
        elements = [*operands(source)]
    elif source is not None and source.op_type == "SplitToSequence":
        elements = _parts(source)
    for edit in reversed(edits):
        elements = None if elements is None else _edited(elements, edit)
    return elements


def _parts(split: ir.Node) -> list[Element] | None:
    x, given, axis = operands(split)[0], operand(split, 1), attribute(split, "axis", 0)
    length = None if x.shape is None else x.shape[axis]
    sizes = np.array(1) if given is None else constant_of(given)
    if not isinstance(length, int) or sizes is None or np.any(sizes < (sizes.ndim == 0)):
        return None
    edges = [0, *sizes.cumsum().tolist()] if sizes.ndim else [*range(0, length, int(sizes)), length]
    keeps_axis = given is not None or bool(attribute(split, "keepdims", 1))
    parts = (_Part(x, axis, *ends, keeps_axis) for ends in itertools.pairwise(edges))
    return [*parts] if edges[-1] == length else None


def _edited(elements: list[Element], edit: ir.Node) -> list[Element] | None:
    if edit.op_type == "Identity":
        return elements
    inserts = edit.op_type == "SequenceInsert"
    given, last = operand(edit, 1 + inserts), len(elements) - (not inserts)
    position = np.array(last) if given is None else constant_of(given)
    if position is None or not -len(elements) <= position.item() <= last or last < 0:
        return None
    at = position.item() + len(elements) * (position.item() < 0)
    return [*elements[:at], *operands(edit)[1 : 1 + inserts], *elements[at + (not inserts) :]]


def _tensor(splicer: Splicer, element: Element) -> ir.Value:
    if isinstance(element, ir.Value):
        return element
    if not element.keeps_axis:
        return splicer.pick(element.source, element.axis, element.start)
    bounds = (splicer.integers([n]) for n in (element.start, element.stop, element.axis))
    return splicer.add("Slice", [element.source, *bounds])


def _shape(element: Element) -> tuple[int, ...] | None:
    if isinstance(element, ir.Value):
        return static_shape(element)
    if (whole := static_shape(element.source)) is None:
        return None
    axis = element.axis % len(whole)
    return (*whole[:axis], *[element.stop - element.start] * element.keeps_axis, *whole[axis + 1 :])


def _is_short(elements: list[Element] | None) -> bool:
    return 0 < len(elements or ()) <= MOST_UNROLLED_NODES


def _length(splicer: Splicer) -> Results | None:
    elements = _elements(splicer.node.inputs[0])
    return None if elements is None else [splicer.integers(len(elements))]


def _at(splicer: Splicer) -> Results | None:
    sequence, position = operands(splicer.node)
    elements, known = _elements(sequence) or [], constant_of(position)
    if known is not None and -len(elements) <= known.item() < len(elements):
        return [_tensor(splicer, elements[known.item()])]
    shapes = set(map(_shape, elements))
    if not _is_short(elements) or len(shapes) > 1 or None in shapes:
        return None
    stacked = splicer.stack([_tensor(splicer, element) for element in elements], 0)
    picked = splicer.add(
        "Gather", [stacked, splicer.add("Reshape", [position, splicer.integers([])])]
    )
    splicer.nodes[-1].name = splicer.node.name  # For the error on a position out of range.
    return [picked]


def _concat(splicer: Splicer) -> Results | None:
    elements, axis = _elements(splicer.node.inputs[0]) or [], attribute(splicer.node, "axis")
    if not _is_short(elements):
        return None
    tensors = [_tensor(splicer, element) for element in elements]
    if attribute(splicer.node, "new_axis"):
        return [splicer.stack(tensors, axis)]
    return [splicer.add("Concat", tensors, axis=axis)]


def _map(splicer: Splicer) -> Results | None:
    inputs, body = operands(splicer.node), attribute(splicer.node, "body")
    count = len(_elements(inputs[0]) or ())
    columns = [
        (_elements(x) or []) if isinstance(x.type, ir.SequenceType) else [x] * count for x in inputs
    ]
    if any(len(column) != count for column in columns) or not splicer.may_unroll(count, body):
        return None
    rows = [
        splicer.call(body, [_tensor(splicer, element) for element in row])
        for row in zip(*columns, strict=True)
    ]
    return [splicer.add("SequenceConstruct", column) for column in zip(*rows, strict=True)]


def _branch(splicer: Splicer) -> Results | None:
    """Where both branches give a sequence of one length, the If gives its tensors instead."""
    node, editor, counts = splicer.node, splicer.editor, list[int | None]()
    for pair in zip(*(body.outputs for body in subgraphs(node)), strict=True):
        first, second = map(_elements, pair)
        is_known = _is_short(first) and len(first or ()) == len(second or ())
        counts.append(len(first or ()) if is_known else None)
    if not any(counts):
        return None
    branches = {}
    for name in ("then_branch", "else_branch"):
        body = branches[name] = attribute(node, name).clone(allow_outer_scope_values=True)
        results = []
        for value, count in zip(body.outputs, counts, strict=True):
            reads = [
                editor.node("SequenceAt", [value, splicer.integers(n)], f"{node.name}/element")
                for n in range(count or 0)
            ]
            body.extend(reads)
            results += [read.outputs[0] for read in reads] or [value]
        body.outputs[:] = results
    flat = ir.node("If", node.inputs, branches, num_outputs=len(results), name=node.name)
    for value in flat.outputs:
        value.name = editor.fresh_name(f"{node.name}_output")
    splicer.insert(flat)
    outputs = iter(flat.outputs)
    return [
        splicer.add("SequenceConstruct", [*itertools.islice(outputs, n)]) if n else next(outputs)
        for n in counts
    ]


def _optional(splicer: Splicer) -> Results | None:
    content = operand(splicer.node, 0)
    if content is not None and not isinstance(content.type, ir.TensorType | ir.SequenceType):
        source = content.producer()
        if source is None or source.op_type != "Optional":
            return None
        content = operand(source, 0)
    if splicer.node.op_type == "OptionalHasElement":
        return [splicer.constant(np.bool_(content is not None))]
    return None if content is None else [content]


RULES: dict[str, Callable[[Splicer], Results | None]] = {
    "ConcatFromSequence": _concat,
    "If": _branch,
    "OptionalGetElement": _optional,
    "OptionalHasElement": _optional,
    "SequenceAt": _at,
    "SequenceLength": _length,
    "SequenceMap": _map,
}
