"""Replacing groups of bindings with calls of a target's kernels."""

import math

from tvm import relax
from tvm.ir import IRModule

from harness.compiler.dataflow import (
    Binding,
    Emitter,
    Expr,
    array_of,
    dtype_of,
    is_constant,
    rewrite_blocks,
    shape_of,
    tidy,
)
from harness.compiler.lowering.concats import Place, place_results, rejoin_slices
from harness.compiler.lowering.cores import core_of, domain_of
from harness.compiler.lowering.groups import STEP_OPS, Group, find_groups
from harness.compiler.lowering.layers import Copy, Earlier, KernelMaker, Layer, Step, View
from harness.compiler.lowering.operators import static_op
from harness.compiler.lowering.views import Fit, as_matrix, find_view


def fuse_layers(module: IRModule, make_kernel: KernelMaker) -> IRModule:
    def rewrite(bindings: list[Binding], read_later: set[Expr], emitter: Emitter) -> None:
        groups = find_groups(bindings, read_later)
        by_result = {group.result: group for group in groups}
        absorbed = {binding.var for group in groups for binding in group.bindings}
        block = _Block(emitter, make_kernel, place_results(bindings, groups))
        for binding in bindings:
            if binding.var in by_result:
                block.layer(by_result[binding.var])
            elif binding.var in block.places:
                block.concat(binding)
            elif binding.var not in absorbed:
                emitter.bindings.append(binding)

    return tidy(rewrite_blocks(rejoin_slices(module), rewrite))


class _Block:
    def __init__(self, emitter: Emitter, make: KernelMaker, places: dict[Expr, Place]) -> None:
        self.emitter, self.make_kernel, self.places = emitter, make, places
        self.definitions: dict[Expr, Expr] = {}
        self.recorded = 0
        # Each write in place gives a buffer a new variable, which orders the writes.
        self.latest: dict[Expr, Expr] = {}
        self.owners: dict[Expr, Expr] = {}

    def layer(self, group: Group) -> None:
        place = self.places[group.result]
        layout = group.matrix(place.layout, group.result)
        assert layout is not None
        core, steps = core_of(group.bindings[0].value, self.view), self._steps(group)
        self._call(Layer(core, steps, View(place.owner, layout)))
        self._define(group.result)

    def concat(self, binding: Binding) -> None:
        for part, place in self.places[binding.var].parts(binding.value):
            held = self.places.get(part)
            if held is None or not held.owner.same_as(place.owner) or held.starts != place.starts:
                self._copy(part, place)
        self._define(binding.var)

    def view(self, x: Expr, fit: Fit) -> View:
        """A view of a shared buffer names its owner, so that a kernel takes the buffer once."""
        self.definitions.update((b.var, b.value) for b in self.emitter.bindings[self.recorded :])
        self.recorded = len(self.emitter.bindings)
        found = find_view(x, self.definitions, fit)
        return View(self.owners.get(found.base, found.base), found.layout)

    def _copy(self, x: Expr, place: Place) -> None:
        domain = domain_of(x)
        source = self.view(x, lambda layout: as_matrix(layout, (), domain))
        layout = place.layout.reshape(domain)
        assert layout is not None
        self._call(Layer(Copy(source), (), View(place.owner, layout)))

    def _steps(self, group: Group) -> tuple[Step, ...]:
        results, steps = {group.bindings[0].var: Earlier(0)}, []
        for binding in group.bindings[1:]:
            var, call, op = binding.var, binding.value, static_op(binding.value)
            if op not in STEP_OPS or (op == "astype" and dtype_of(var) == "float32"):
                results[var] = results[call.args[0]]
                continue
            operands = [results.get(x) or self._operand(x, group, var) for x in call.args]
            if op == "nn.leakyrelu":
                operands.append(float(call.attrs.alpha))
            steps.append(Step(op.removeprefix("nn."), tuple(operands)))
            results[var] = Earlier(len(steps))
        return tuple(steps)

    def _operand(self, x: Expr, group: Group, reader: Expr) -> View | float:
        if is_constant(x) and math.prod(shape_of(x)) == 1:
            return float(array_of(x).item())
        return self.view(x, lambda layout: group.matrix(layout, reader))

    def _call(self, layer: Layer) -> None:
        kernel, owner = self.make_kernel(layer), layer.result.base
        function = self.emitter.builder.add_func(kernel.function, kernel.name)
        arguments = [self.latest.get(x, x) for x in kernel.arguments]
        if owner in self.latest:
            call = relax.call_tir_inplace(function, arguments, len(arguments) - 1, owner.ty)
        else:
            call = relax.call_tir(function, arguments[:-1], owner.ty)
        self.latest[owner] = self.emitter.emit(call)
        self.owners[self.latest[owner]] = owner

    def _define(self, var: Expr) -> None:
        place = self.places[var]
        box = self.latest[place.owner]
        for axis, (start, size) in enumerate(zip(place.starts, place.shape, strict=True)):
            box = self.emitter.slice(box, axis, start, start + size)
        self.emitter.bind(var, box)
