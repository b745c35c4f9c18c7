"""Postcondition: no Split is left whose sizes are known.

Relax imports a Split as one tuple, and a partitioner that merges groups around tuples can end up
with two groups that need each other. A Slice for each part computes the same and has no tuple.
"""

import numpy as np
import onnx_ir as ir

from harness.ops.graph import Editor, all_nodes, opset
from harness.ops.nodes import attribute, is_used, operands, origin_of
from harness.ops.registry import op_of

_FIRST_OPSET_WITH_SLICE_INPUTS = 10


def break_cycles(model: ir.Model) -> None:
    editor = Editor(model)
    for node in list(all_nodes(model)):
        if op_of(node) == "Split":
            _dissolve(node, editor)


def _dissolve(split: ir.Node, editor: Editor) -> None:
    assert split.graph is not None
    axis = attribute(split, "axis", 0)
    shapes = [part.shape for part in split.outputs if part.shape is not None]
    sizes = [size for shape in shapes if isinstance(size := shape[axis], int)]
    if len(sizes) != len(split.outputs):
        return
    axis %= len(shapes[0])
    results: list[ir.Value | None] = []
    for index, part in enumerate(split.outputs):
        if not is_used(part):
            results.append(None)
            continue
        start, name = sum(sizes[:index]), f"{split.name}/part_{index}"
        bounds = {"starts": [start], "ends": [start + sizes[index]], "axes": [axis]}
        data = operands(split)[0]
        if opset(editor.model) < _FIRST_OPSET_WITH_SLICE_INPUTS:
            piece = editor.node("Slice", [data], name, **bounds)
        else:
            inputs = [
                editor.constant(f"{name}/{k}", np.array(v, np.int64)) for k, v in bounds.items()
            ]
            piece = editor.node("Slice", [data, *inputs], name)
        piece.meta["origin"] = origin_of(split)
        piece.outputs[0].type, piece.outputs[0].shape = part.type, part.shape
        split.graph.insert_before(split, piece)
        results.append(piece.outputs[0])
    editor.replace(split, results)
