"""Fused ops as the template arguments of kernels/*.cuh."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.ops.dtypes import DTYPES, byte_size
from harness.ops.window import Window
from harness.support.relax.exprs import Expr, is_constant
from harness.transforms.fused_op import Earlier, EpilogueOp, FusedOp, View
from harness.transforms.layout import Axis


def template(name: str, *arguments: object) -> str:
    spelled = (str(a).lower() if isinstance(a, bool) else str(a) for a in arguments)
    return f"harness::{name}<{', '.join(spelled)}>"


def number(value: float) -> str:
    return template("Number", f"{np.float32(value).view(np.uint32):#x}u")


def widest(limit: int, *multiples: int) -> int:
    """The largest power of two, up to `limit`, that divides them all."""
    return int(np.gcd.reduce([limit, *multiples]))


def access_width(view: View) -> int:
    """How many adjacent channels an aligned access of at most 16 bytes can take."""
    layout = view.layout
    if layout.stride(-1) != 1:
        return 1
    *outer, innermost = (run for axis in layout.axes for run in axis)
    limit = 16 // byte_size(view.dtype)
    return widest(limit, layout.offset, innermost.size, *(run.stride for run in outer))


def slides(window: Window, x: View) -> list[str]:
    fields = window.output_size, window.kernel, window.strides, window.dilations, window.before
    return [template("Slide", *values) for values in zip(x.shape[1:3], *fields, strict=True)]


def _axis(axis: Axis) -> str:
    return template("Axis", *(template("Run", *run) for run in axis))


def _bias(fused: FusedOp) -> View | None:
    """The per-channel constant that the epilogue adds first, if nothing else reads the anchor."""
    uses = [op for op in fused.epilogue for x in op.operands if x == Earlier(0)]
    if len(uses) != 1 or uses[0] is not fused.epilogue[0] or uses[0].op != "add":
        return None
    (other,) = (x for x in uses[0].operands if x != Earlier(0))
    if isinstance(other, View) and is_constant(other.base):
        return None if any(run.stride for run in other.layout.axes[0]) else other
    return None


class TemplateEmitter:
    """Knows which of a kernel's arguments each tensor is."""

    def __init__(self, arguments: Sequence[Expr]) -> None:
        self._slots = {tensor: slot for slot, tensor in enumerate(arguments)}

    def view(self, view: View) -> str:
        *outer, channels = map(_axis, view.layout.axes)
        place = self._slots[view.base], DTYPES[view.dtype].cuda, view.layout.offset
        return template("View", *place, access_width(view), channels, *outer)

    def output(self, fused: FusedOp) -> str:
        stores = template("Stores", *map(self.view, fused.results))
        return template("Output", fused.shape[1], stores, *map(self._epilogue_op, fused.epilogue))

    def started_output(self, fused: FusedOp) -> str:
        """For a kernel that starts its accumulators from the bias, which then costs nothing."""
        bias = _bias(fused)
        if bias is None:
            return template("Started", number(0), self.output(fused))

        def moved(x: Earlier | View | float) -> Earlier | View | float:
            return Earlier(x.index - 1) if isinstance(x, Earlier) else x

        epilogue = tuple(
            EpilogueOp(op.op, tuple(map(moved, op.operands))) for op in fused.epilogue[1:]
        )
        return template(
            "Started", self._operand(bias), self.output(replace(fused, epilogue=epilogue))
        )

    def _epilogue_op(self, op: EpilogueOp) -> str:
        return template("EpilogueOp", f"harness::op::{op.op}", *map(self._operand, op.operands))

    def _operand(self, operand: Earlier | View | float) -> str:
        if isinstance(operand, Earlier):
            return template("Earlier", operand.index)
        return (
            template("Load", self.view(operand)) if isinstance(operand, View) else number(operand)
        )
