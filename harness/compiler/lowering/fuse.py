"""Replacing groups of bindings with calls of a target's kernels."""

from collections.abc import Sequence

import numpy as np
from tvm import relax, tirx
from tvm.ir import IRModule

from harness.compiler.dataflow import (
    Binding,
    Emitter,
    Expr,
    array_of,
    dtype_of,
    is_constant,
    rewrite_blocks,
    tidy,
)
from harness.compiler.lowering.concats import Place, Placement, place_results, rejoin_slices
from harness.compiler.lowering.cores import core_of, domain_of
from harness.compiler.lowering.groups import STEP_OPS, Group, find_groups, readers_in
from harness.compiler.lowering.layers import Copy, Earlier, KernelMaker, Layer, Step, View
from harness.compiler.lowering.merging import Team, TeamFinder
from harness.compiler.lowering.operators import static_op
from harness.compiler.lowering.views import Fit, as_matrix, find_view
from harness.compiler.origins import numbers_in, tag


def fuse_layers(module: IRModule, make_kernel: KernelMaker, find_teams: TeamFinder) -> IRModule:
    """A kernel is asked for all the layers of a team at once."""

    def rewrite(bindings: list[Binding], read_later: set[Expr], emitter: Emitter) -> None:
        readers = readers_in(bindings, read_later)
        groups = find_groups(bindings, readers)
        teams = find_teams(groups, readers)
        order = {binding.var: index for index, binding in enumerate(bindings)}
        # A team runs where the earliest of its results is defined, ahead of all their readers.
        by_result = {min((g.result for g in t.kept), key=order.__getitem__): t for t in teams}
        absorbed = {binding.var for group in groups for binding in group.bindings}
        block = _Block(emitter, make_kernel, place_results(bindings, groups))
        for binding in emitter.each(bindings):
            if team := by_result.get(binding.var):
                block.layers(team)
            elif binding.var in absorbed:
                continue
            elif binding.var in block.plan.places:
                block.concat(binding)
            else:
                emitter.bindings.append(binding)

    return tidy(rewrite_blocks(rejoin_slices(module), rewrite))


class _Block:
    def __init__(self, emitter: Emitter, make_kernel: KernelMaker, plan: Placement) -> None:
        self.emitter, self.make_kernel, self.plan = emitter, make_kernel, plan
        self.definitions: dict[Expr, Expr] = {}
        self.recorded = 0
        # Each write in place gives a buffer a new variable, which orders the writes.
        self.latest: dict[Expr, Expr] = {}
        self.owners: dict[Expr, Expr] = {}

    def layers(self, team: Team) -> None:
        members = (binding.var.name for group in team.groups for binding in group.bindings)
        self.emitter.tag = tag(numbers_in(*members))
        self._call([self._layer(group) for group in team.groups])
        for group in team.kept:
            self._define(group.result)

    def concat(self, binding: Binding) -> None:
        for part, place in self.plan.places[binding.var].parts(binding.value):
            if (place.owner, place.starts + place.shape) not in self.plan.filled:
                self._copy(part, place)
        self._define(binding.var)

    def view(self, x: Expr, fit: Fit, cast_from: str | None = None) -> View:
        """A view of a shared buffer names its owner, so that a kernel takes the buffer once."""
        self.definitions.update((b.var, b.value) for b in self.emitter.bindings[self.recorded :])
        self.recorded = len(self.emitter.bindings)
        found = find_view(x, self.definitions, fit, cast_from)
        return View(self.owners.get(found.base, found.base), found.layout)

    def _layer(self, group: Group) -> Layer:
        place = self.plan.places[group.result]
        layout = group.matrix(place.layout, group.result)
        assert layout is not None
        stores = [(place.owner, layout), *self.plan.echoes.get(group.result, ())]
        core = core_of(group.bindings[0].value, self.view)
        return Layer(core, self._steps(group), tuple(View(*store) for store in stores))

    def _copy(self, x: Expr, place: Place) -> None:
        domain = domain_of(x)
        source = self.view(x, lambda layout: as_matrix(layout, (), domain), "float16")
        layout = place.layout.reshape(domain)
        assert layout is not None
        self._call([Layer(Copy(source), (), (View(place.owner, layout),))])

    def _steps(self, group: Group) -> tuple[Step, ...]:
        (first, *rest), steps = group.bindings, list[Step]()
        if static_op(first.value) == "nn.layer_norm":
            for op, x, neutral in zip(
                ("multiply", "add"), first.value.args[1:], (1, 0), strict=True
            ):
                if not is_constant(x) or np.any(array_of(x) != neutral):
                    steps.append(
                        Step(op, (Earlier(len(steps)), self._operand(x, group, first.var)))
                    )
        results = {first.var: Earlier(len(steps))}
        for binding in rest:
            var, call, op = binding.var, binding.value, str(static_op(binding.value))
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
        if is_constant(x) and array_of(x).size == 1:
            return float(array_of(x).item())
        return self.view(x, lambda layout: group.matrix(layout, reader), "float16")

    def _call(self, layers: Sequence[Layer]) -> None:
        kernel = self.make_kernel(layers)
        # TVM passes the buffers that are written in place first, and then the new ones.
        function, written = kernel.function, kernel.written
        reused, fresh = ([x for x in written if (x in self.latest) == old] for old in (True, False))
        parameters = dict(zip([*kernel.read, *written], function.params, strict=True))
        ordered = [parameters[x] for x in (*kernel.read, *reused, *fresh)]
        function = tirx.PrimFunc(ordered, function.body, attrs=function.attrs)
        name = self.emitter.builder.add_func(function, kernel.name)
        arguments = [self.latest.get(x, x) for x in (*kernel.read, *reused)]
        types = [x.ty for x in (*reused, *fresh)]
        if reused:
            in_place = [*range(len(kernel.read), len(arguments)), *[-1] * len(fresh)]
            call = self.emitter.emit(relax.call_tir_inplace(name, arguments, in_place, types))
        else:
            call = self.emitter.emit(relax.call_tir(name, arguments, types))
        for index, owner in enumerate((*reused, *fresh)):
            self.latest[owner] = self.emitter.emit(call[index]) if types[1:] else call
            self.owners[self.latest[owner]] = owner

    def _define(self, var: Expr) -> None:
        place = self.plan.places[var]
        box = self.latest[place.owner]
        for axis, (start, size) in enumerate(zip(place.starts, place.shape, strict=True)):
            box = self.emitter.slice(box, axis, start, start + size)
        self.emitter.bind(var, box)
