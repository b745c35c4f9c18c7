"""Legalising nodes whose operands break ONNX's rules, as some exporters write them.

Postcondition: a Range has three scalars of one type, and no float64 constant meets a narrower float
in one operation. This runs inside the folding sweep, since only then are the types known, and so
that a float64 chain is narrowed once, at its end.
"""

import numpy as np
import onnx_ir as ir

from harness.ops.builder import Builder
from harness.ops.graph import Editor
from harness.ops.nodes import constant_of, is_constant, operand, operands
from harness.ops.registry import Trait, has, op_of
from harness.support.diagnostics import Diagnostics


def legalise_types(node: ir.Node, editor: Editor, diagnostics: Diagnostics) -> None:
    if op_of(node) == "Range":
        _legalise_range(node, editor, diagnostics)
    elif op_of(node) == "Pad" and (axes := constant_of(operand(node, 3))) is not None:
        # ONNX allows int32 here, and its own shape inference does not.
        node.replace_input_with(3, editor.constant(f"{node.name}/axes", axes.astype(np.int64)))
    elif op_of(node) == "STFT":
        _add_parts_axis(Builder(node, editor))
    elif has(node, Trait.SAME_TYPES):
        _narrow_float64_constants(node, editor, diagnostics)


def _add_parts_axis(g: Builder) -> None:
    """PyTorch gives a real signal as [batch, samples], which ONNX Runtime accepts."""
    if g[0].shape is not None and len(g[0].shape) == 2:
        g.node.replace_input_with(0, g.unsqueeze(g[0], 2))


def _legalise_range(node: ir.Node, editor: Editor, diagnostics: Diagnostics) -> None:
    bounds = [array for value in node.inputs if (array := constant_of(value)) is not None]
    if len(bounds) != 3 or any(bound.size != 1 for bound in bounds):
        return
    types = {bound.dtype for bound in bounds}
    if len(types) == 1 and not any(bound.ndim for bound in bounds):
        return
    floats = [dtype for dtype in types if dtype.kind == "f"]
    common = np.result_type(*(floats or types))
    declared = node.outputs[0].dtype
    if declared is not None and all(bound.astype(declared.numpy()) == bound for bound in bounds):
        common = declared.numpy()
    for index, bound in enumerate(bounds):
        scalar = editor.constant(f"{node.name}/bound", bound.reshape(()).astype(common))
        node.replace_input_with(index, scalar)
    if len(types) > 1:
        diagnostics.rewrote("range_types", node.name, f"Range's mixed operands became {common}.")


def _narrow_float64_constants(node: ir.Node, editor: Editor, diagnostics: Diagnostics) -> None:
    narrow = [v for v in operands(node) if v.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)]
    wide = [value for value in operands(node) if value.dtype == ir.DataType.DOUBLE]
    if not narrow or not wide or not all(map(is_constant, wide)):
        return
    assert narrow[0].dtype is not None
    dtype = narrow[0].dtype.numpy()
    for index, value in enumerate(node.inputs):
        if value in wide and (array := constant_of(value)) is not None:
            node.replace_input_with(
                index, editor.constant(f"{node.name}/narrowed", array.astype(dtype))
            )
    diagnostics.rewrote("narrowed_float64", node.name, f"A float64 constant became {dtype}.")
