"""Bilinear resizing, with positions rounded as ONNX Runtime rounds them.

TVM's definition multiplies by the inverse of the scale. That differs in a position's last bit,
which at 3,000 pixels moves the result by 1e-3.
"""

from typing import Any

from tvm import te, tirx

from harness.support.relax.dataflow import Emitter
from harness.support.relax.exprs import Expr, shape_of
from harness.transforms.arithmetic import opaque


def bilinear(emitter: Emitter, call: Expr) -> Expr | None:
    if call.attrs.method != "linear":
        return None
    down = str(call.attrs.layout).index("H")

    def compute(x: Any) -> Any:
        def element(*at: Any) -> Any:
            rows, columns = (_taps(call, axis, at[axis]) for axis in (down, down + 1))
            first, *rest = (
                x(*at[:down], row, column, *at[down + 2 :]).astype("float32") * (high * wide)
                for row, high in rows
                for column, wide in columns
            )
            return sum(rest, first).astype(str(call.ty.dtype))

        return te.compute(call.ty.shape.values, element)

    return emitter.builder.call_te(compute, call.args[0], primfunc_name_hint="bilinear")


def _taps(call: Expr, axis: int, index: Any) -> list[tuple[Any, Any]]:
    """The two sources of a result, with their weights.

    `Rule.taps` gives the same as tables, but reading those here is slower on the CPU.
    """
    size, result = shape_of(call.args[0])[axis], shape_of(call)[axis]
    step, transform = index.astype("float32"), call.attrs.coordinate_transformation_mode

    def divided(x: Any, divisor: float) -> Any:
        return x / opaque(tirx.const(divisor, "float32"))

    if transform == "align_corners":
        position = divided(step * (size - 1), result - 1)
    elif transform == "asymmetric":
        position = divided(step, result / size)
    else:
        position = divided(step + 0.5, result / size) - 0.5
    floor = tirx.floor(position)
    left, weight = floor.astype("int32"), position - floor
    taps = (left, 1 - weight), (left + 1, weight)
    return [(tirx.max(tirx.min(source, size - 1), 0), share) for source, share in taps]
