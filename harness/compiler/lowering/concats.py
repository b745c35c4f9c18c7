"""Concatenation for free: producers write into slices of one buffer."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import relax
from tvm.ir import IRModule
from tvm.relax import op as R

from harness.compiler.dataflow import Binding, Emitter, Expr, rewrite_blocks, shape_of, tidy
from harness.compiler.lowering.groups import Group
from harness.compiler.lowering.layout import Layout
from harness.compiler.lowering.operators import sliced_ranges, static_op


@dataclass(frozen=True, eq=False)
class Place:
    """A box within the buffer of the variable `owner`."""

    owner: Expr
    starts: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, var: Expr) -> "Place":
        return cls(var, (0,) * len(shape_of(var)), shape_of(var))

    @property
    def layout(self) -> Layout:
        layout: Layout | None = Layout.dense(shape_of(self.owner))
        for axis, (start, size) in enumerate(zip(self.starts, self.shape, strict=True)):
            layout = layout and layout.slice(axis, start, size)
        assert layout is not None
        return layout

    def parts(self, concat: Expr) -> list[tuple[Expr, "Place"]]:
        """Where each operand lies, if the concatenation lies here."""
        starts, axis, found = list(self.starts), concat.attrs.axis % len(self.shape), []
        for part in concat.args[0].fields:
            found.append((part, Place(self.owner, tuple(starts), shape_of(part))))
            starts[axis] += shape_of(part)[axis]
        return found


def _is_concat(expr: Expr) -> bool:
    return static_op(expr) == "concat" and isinstance(expr.args[0], relax.Tuple)


def place_results(bindings: Sequence[Binding], groups: Sequence[Group]) -> dict[Expr, Place]:
    """A place for each layer's result, and for each concatenation that layers feed."""
    producers = {group.result: group for group in groups}
    concats: dict[Expr, Expr] = {}
    for binding in bindings:
        parts = binding.value.args[0].fields if _is_concat(binding.value) else ()
        if any(part in producers or part in concats for part in parts):
            concats[binding.var] = binding.value
    places: dict[Expr, Place] = {}
    for var, concat in reversed(concats.items()):
        for part, place in places.setdefault(var, Place.whole(var)).parts(concat):
            if part in concats or (
                part in producers and producers[part].matrix(place.layout, part)
            ):
                places.setdefault(part, place)
    return {var: Place.whole(var) for var in producers} | places


def rejoin_slices(module: IRModule) -> IRModule:
    """Where a concatenation takes a tensor's slices in order, it takes the tensor instead."""

    def rewrite(bindings: list[Binding], read_later: set[Expr], emitter: Emitter) -> None:
        definitions = {binding.var: binding.value for binding in bindings}
        for binding in bindings:
            if not _is_concat(binding.value):
                emitter.bindings.append(binding)
                continue
            axis = binding.value.attrs.axis % len(shape_of(binding.var))
            parts = _rejoined(list(binding.value.args[0].fields), axis, definitions)
            emitter.bind(binding.var, R.concat(parts, axis) if parts[1:] else parts[0])

    return tidy(rewrite_blocks(module, rewrite))


def _rejoined(parts: list[Expr], axis: int, definitions: dict[Expr, Expr]) -> list[Expr]:
    joined: list[Expr] = []
    source, reached, first = None, 0, 0
    for part in parts:
        call = definitions.get(part)
        ranges = sliced_ranges(call) if static_op(call) == "strided_slice" else None
        joined.append(part)
        if call is None or not ranges or list(ranges) != [axis] or ranges[axis].step != 1:
            source = None
            continue
        if ranges[axis].start == 0:
            source, reached, first = call.args[0], 0, len(joined) - 1
        if source is None or not source.same_as(call.args[0]) or ranges[axis].start != reached:
            source = None
            continue
        reached = ranges[axis].stop
        if reached == shape_of(source)[axis]:
            joined[first:] = [source]
    return joined
