"""Postcondition: every expert is computed, and its result is selected. No If or NonZero is left.

Selecting, and not multiplying by zero, keeps an unchosen expert's inf or NaN out of the answer.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir

from harness.errors import InputError
from harness.frontend import ort
from harness.frontend.passes.fold_constants import fold_constants
from harness.frontend.passes.mask_operands import OperandMasks
from harness.ops.cost import flops
from harness.ops.graph import Editor, consumers, inner_nodes, reachable
from harness.ops.nodes import attribute, constant_of, operands, static_shape
from harness.ops.registry import op_of
from harness.support.diagnostics import Diagnostics
from harness.support.options import Feeds

_SCATTERS = ("ScatterElements", "ScatterND")
_MIXES_ROWS = ("Reduce", "Softmax", "LogSoftmax", "CumSum", "TopK", "ArgM", "LpNormalization")


def densify(model: ir.Model, samples: Sequence[Feeds], diagnostics: Diagnostics) -> None:
    graph, editor = model.graph, Editor(model)
    if not any(op_of(node) in ("If", "NonZero") for node in graph):
        return
    before, answers = sum(map(flops, graph)), _answers(model, samples)
    unchosen = OperandMasks(editor)
    while branch := next((node for node in graph if op_of(node) == "If"), None):
        _compute_both(branch, editor, unchosen)
    masks = dict(
        pair
        for node in list(graph)
        if op_of(node) == "NonZero"
        for pair in _dispatch_all(node, editor, unchosen)
    )
    fold_constants(model, diagnostics)
    unchosen.apply()
    for scatter, mask in masks.items():
        _select_rows(scatter, mask, Editor(model))
    fold_constants(model, diagnostics)
    for got, wanted in zip(_answers(model, samples), answers, strict=True):
        if got.shape != wanted.shape or not np.allclose(got, wanted, 1e-3, 1e-3, equal_nan=True):
            raise InputError(
                "--dense would change this model's answer: an expert mixes the rows routed to it."
            )
    added = sum(map(flops, graph)) - before
    message = f"Every expert is computed: {added:,} FLOPs beside the {before:,} that always ran."
    diagnostics.rewrote("dense", None, message)


def _answers(model: ir.Model, samples: Sequence[Feeds]) -> list[np.ndarray]:
    try:
        session = ort.open_session(model, optimise=False)
        return [result for sample in samples for result in session.run(None, sample)]
    except ort.OrtError as error:
        raise InputError(f"--dense cannot check its result: {error}") from error


def _refuse(node: ir.Node, reason: str) -> NoReturn:
    raise InputError(f"--dense cannot rewrite '{node.name}' ({node.op_type}): {reason}.")


def _add(before: ir.Node, editor: Editor, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
    values = [
        x if isinstance(x, ir.Value) else editor.constant(f"{before.name}/dense", np.array(x))
        for x in inputs
    ]
    before.prepend(node := editor.node(op, values, f"{before.name}/{op}", **attributes))
    return node.outputs[0]


def _compute_both(node: ir.Node, editor: Editor, unchosen: OperandMasks) -> None:
    if any(static_shape(value) is None for value in node.outputs):
        _refuse(node, "its branches give different shapes")
    if any(op_of(inner) == "Loop" for inner in inner_nodes(node)):
        _refuse(node, "a loop in it need not end where its branch is not taken")
    taken, other = (list(attribute(node, name).outputs) for name in ("then_branch", "else_branch"))
    condition = _add(node, editor, "Reshape", node.inputs[0], np.zeros(0, np.int64))
    for name, test in (("then_branch", "Identity"), ("else_branch", "Not")):
        body = attribute(node, name)
        unchosen.add(body.all_nodes(), _add(node, editor, test, condition))
        moved = list(body)
        body.outputs.clear()
        body.remove(moved)
        node.prepend(moved)
    results = [
        _add(node, editor, "Where", condition, *pair) for pair in zip(taken, other, strict=True)
    ]
    for result, old in zip(results, node.outputs, strict=True):
        result.type, result.shape = old.type, old.shape
    editor.replace(node, results)


def _dispatch_all(
    node: ir.Node, editor: Editor, unchosen: OperandMasks
) -> list[tuple[ir.Node, ir.Value]]:
    """Route every candidate to the expert. Returns each scatter behind it, with the mask."""
    mask = operands(node)[0]
    shape, routed = (
        static_shape(mask),
        reachable([node], consumers, lambda n: op_of(n) not in _SCATTERS),
    )
    if shape is None:
        _refuse(node, "the shape of its mask depends on the data")
    for inner in (node, *routed):
        if any(value.is_graph_output() for value in inner.outputs):
            _refuse(
                node, "its rows reach an output without being scattered back, so it is no dispatch"
            )
        if op_of(inner).startswith(_MIXES_ROWS) and _works_across_rows(inner):
            _refuse(node, f"'{inner.name}' works across the routed rows")
    scatters = {user for inner in (node, *routed) for user in consumers(inner)} - routed
    live = _add(
        node, editor, "Reshape", _add(node, editor, "Cast", mask, to=int(ir.DataType.BOOL)), [-1]
    )
    unchosen.add(routed, _add(node, editor, "Identity", live))
    editor.replace(
        node, [editor.constant(f"{node.name}/all", np.indices(shape).reshape(len(shape), -1))]
    )
    # Nothing reads the mask until the scatters are rewritten, and folding would drop it.
    ordered = sorted(scatters, key=lambda scatter: str(scatter.name))
    holders = [_add(scatter, editor, "Not", live) for scatter in ordered]
    editor.model.graph.outputs.extend(holders)
    return list(zip(ordered, holders, strict=True))


def _works_across_rows(node: ir.Node) -> bool:
    given = constant_of(node.inputs[1]) if node.inputs[1:] and op_of(node) != "TopK" else None
    default = 0 if op_of(node).startswith(("Reduce", "ArgM")) else -1
    axes = np.ravel(
        attribute(node, "axes", attribute(node, "axis", default)) if given is None else given
    )
    shape = operands(node)[0].shape
    return shape is None or any(not isinstance(shape[int(axis)], int) for axis in axes)


def _select_rows(scatter: ir.Node, holder: ir.Value, editor: Editor) -> None:
    graph, source = editor.model.graph, holder.producer()
    assert source is not None
    live = operands(source)[0]
    graph.outputs.remove(holder)
    (base, given, updates), reduction = operands(scatter), attribute(scatter, "reduction", "none")
    indices, shape, rows = constant_of(given), static_shape(base), static_shape(live)
    if indices is None or shape is None or rows is None or reduction not in ("none", "add"):
        _refuse(scatter, "it does not put whole rows back at the places that they were taken from")
    if op_of(scatter) == "ScatterND":
        depth = indices.shape[-1]
        places = tuple(indices.reshape(-1, depth).T)
        targets = np.asarray(np.ravel_multi_index(places, shape[:depth], "wrap"))
    else:
        depth, targets = 1, indices.reshape(len(indices), -1)[:, 0] % shape[0]
        is_by_rows = (indices.T % shape[0] == targets).all() and indices.shape[1:] == shape[1:]
        if attribute(scatter, "axis", 0) % len(shape) or not is_by_rows:
            _refuse(scatter, "it does not scatter whole rows along its first axis")
    if targets.size != rows[0]:
        _refuse(scatter, "it does not scatter one row for each that was routed")

    def add(op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return _add(scatter, editor, op, *inputs, **attributes)

    count = int(np.prod(shape[:depth]))
    result, updates = add("Reshape", base, [count, -1]), add("Reshape", updates, [targets.size, -1])
    sources = [np.flatnonzero(targets == target) for target in range(count)]
    for turn in range(max(map(len, sources))):
        picks = [found[turn] if turn < len(found) else 0 for found in sources]
        has_turn = [turn < len(found) for found in sources]
        is_live = add("Reshape", add("And", add("Gather", live, picks), has_turn), [count, 1])
        picked = add("Gather", updates, picks)
        result = add(
            "Where", is_live, add("Add", result, picked) if reduction == "add" else picked, result
        )
    result = add("Reshape", result, shape)
    result.type, result.shape = base.type, base.shape
    editor.replace(scatter, [result])
