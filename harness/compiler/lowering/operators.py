"""Facts about Relax operators that several rewrites need."""

from collections.abc import Callable
from typing import Any

from tvm import relax, tirx

from harness.compiler.dataflow import (
    Binding,
    Emitter,
    Expr,
    ints,
    leaves,
    op_name,
    shape_of,
    tensor_types,
)

ELEMENTWISE = frozenset(
    "abs acos acosh add asin asinh astype atan atanh bitwise_and bitwise_not bitwise_or "
    "bitwise_xor ceil cos cosh divide equal erf exp floor floor_mod greater greater_equal isnan "
    "less less_equal log logical_and logical_not logical_or logical_xor maximum minimum mod "
    "multiply negative nn.gelu nn.gelu_tanh nn.leakyrelu nn.relu nn.softplus power round rsqrt "
    "sigmoid sign sin sinh sqrt subtract tan tanh where".split()
)


def static_op(expr: Expr) -> str | None:
    """`add` for a call of relax.add on static, non-empty tensors; None for anything else."""
    name = op_name(expr)
    if name is None:
        return None
    types = [*(leaf.ty for leaf in leaves(expr)), *tensor_types(expr)]
    return name.removeprefix("relax.") if all(map(_is_static_and_not_empty, types)) else None


def _is_static_and_not_empty(ty: Any) -> bool:
    shape = ty.shape if isinstance(ty, relax.TensorType) else None
    return isinstance(shape, relax.ShapeExpr) and all(
        isinstance(size, tirx.IntImm) and size.value for size in shape.values[:]
    )


def sliced_ranges(call: Expr) -> dict[int, range] | None:
    """The positions that a strided_slice keeps, by axis."""
    x, *settings = call.args
    if not all(isinstance(item, tirx.IntImm) for setting in settings for item in setting.fields):
        return None
    shape, (axes, *bounds) = shape_of(x), map(ints, settings)
    return {
        axis % len(shape): range(shape[axis])[slice(*bound)]
        for axis, *bound in zip(axes, *bounds, strict=True)
    }


def permutation(call: Expr) -> list[int]:
    rank = len(shape_of(call))
    axes = range(rank)[::-1] if call.attrs.axes is None else ints(call.attrs.axes)
    return [axis % rank for axis in axes]


def inverse(order: list[int] | tuple[int, ...]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def replacing(
    rules: dict[str, Callable[[Emitter, Expr], Expr | None]],
) -> Callable[[list[Binding], set[Expr], Emitter], None]:
    """A block rewrite from rules by operator. A rule that returns None leaves its call alone."""

    def rewrite(bindings: list[Binding], read_later: set[Expr], emitter: Emitter) -> None:
        for binding in emitter.each(bindings):
            rule = rules.get(str(op_name(binding.value)).removeprefix("relax."))
            replacement = (
                rule(emitter, binding.value) if rule and static_op(binding.value) else None
            )
            if replacement is None:
                emitter.bindings.append(binding)
            else:
                emitter.bind(binding.var, replacement)

    return rewrite
