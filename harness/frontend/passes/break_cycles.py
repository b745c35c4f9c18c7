"""Postcondition: no Split is left whose sizes are known.

Relax imports a Split as one tuple, and a partitioner that merges groups around tuples can end up
with two groups that need each other. A Slice for each part computes the same and has no tuple.
"""

import itertools

import onnx_ir as ir

from harness.ops.builder import Builder
from harness.ops.graph import Editor, all_nodes
from harness.ops.nodes import attribute, is_used
from harness.ops.registry import op_of


def break_cycles(model: ir.Model) -> None:
    editor = Editor(model)
    for node in [node for node in all_nodes(model) if op_of(node) == "Split"]:
        axis = attribute(node, "axis", 0)
        shapes = [part.shape for part in node.outputs if part.shape is not None]
        sizes = [size for shape in shapes if isinstance(size := shape[axis], int)]
        if len(sizes) == len(node.outputs):
            builder, ends = Builder(node, editor), itertools.accumulate(sizes)
            parts = [
                builder.slice(builder[0], axis, end - size, end) if is_used(part) else None
                for part, size, end in zip(node.outputs, sizes, ends, strict=True)
            ]
            editor.replace(node, parts)
