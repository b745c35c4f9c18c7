"""`partition_for_tensorrt` for Relax modules from any front end, in the form that TVM's gives."""

from collections.abc import Collection, Sequence
from typing import Any

import tvm
from tvm import relax
from tvm.ir import IRModule

from harness.backends.tensorrt.offload import entries  # noqa: F401
from harness.backends.tensorrt.offload.stages import Region, is_glue, plan_block
from harness.backends.tensorrt.offload.table import reason_to_decline
from harness.support.options import require_choice
from harness.support.relax.dataflow import (
    Binding,
    Emitter,
    eliminate_dead_code,
    require_well_formed,
    rewrite_blocks,
    sequence,
)
from harness.support.relax.exprs import (
    Expr,
    has_static_shape,
    is_tensor,
    op_name,
    substituted,
    with_arguments,
)


def partition_for_tensorrt(mod: IRModule, exclude: Collection[str] = ()) -> IRModule:
    """Group what TensorRT takes into the fewest acyclic `Codegen="tensorrt"` functions.

    `exclude` names Relax operators that stay on TVM, such as `relax.nn.leakyrelu`. Bind the
    weights first, so that they reach the regions as constants.
    """
    excluded = {exclude} if isinstance(exclude, str) else set(exclude)
    for name in excluded:
        require_choice("Relax operator", name, list(map(str, tvm.ir.Op.list_op_names())))
    taken = {name.name_hint for name in mod.get_global_vars()}

    def rewrite(bindings: list[Binding], read_later: set[Expr], emitter: Emitter) -> None:
        declined = {
            binding.var: "declined"
            for binding in bindings
            if not is_glue(binding) and not _is_offloaded(binding, excluded)
        }
        for part in plan_block(bindings, read_later, declined, keep_idle_regions=False):
            if not isinstance(part, Region):
                emitter.bindings.append(part)
                continue
            names = (f"fused_region{n}_tensorrt" for n in range(len(taken) + 1))
            taken.add(name := next(name for name in names if name not in taken))
            function = emitter.builder.add_func(_region_function(part, name), name)
            call = emitter.emit(relax.Call(function, part.inputs))
            for index, var in enumerate(part.outputs):
                emitter.bind(var, relax.TupleGetItem(call, index) if part.outputs[1:] else call)

    mod = relax.transform.ConvertToDataflow(1)(mod)
    for part in (_read_static_shapes, _inline_tuples, rewrite):
        mod = eliminate_dead_code(rewrite_blocks(mod, part))
    require_well_formed(mod, "partitioning")
    return mod


def _is_offloaded(binding: Binding, excluded: Collection[str]) -> bool:
    return (
        isinstance(binding, relax.VarBinding)
        and op_name(binding.value) not in excluded
        and reason_to_decline(binding.value) is None
    )


def _read_static_shapes(bindings: list[Binding], read_later: set[Expr], emitter: Emitter) -> None:
    """Asking a tensor for a shape that is known would make a path out of TensorRT and back."""
    for binding in bindings:
        asks = op_name(binding.value) == "relax.shape_of"
        if asks and has_static_shape(binding.value.args[0].ty):
            emitter.bind(binding.var, binding.value.args[0].ty.shape)
        else:
            emitter.bindings.append(binding)


def _inline_tuples(bindings: list[Binding], read_later: set[Expr], emitter: Emitter) -> None:
    """A concat of a named tuple reads the tuple's tensors instead, so that no region takes one."""
    tuples = {b.var: b.value for b in bindings if isinstance(b.value, relax.Tuple)}
    for binding in bindings:
        value = binding.value
        if op_name(value) in ("relax.concat", "relax.einsum") and not is_tensor(value.args[0]):
            whole = tuples.get(value.args[0], value.args[0])
            if isinstance(whole, relax.Var):
                whole = relax.Tuple([whole[index] for index in range(len(whole.ty.fields))])
            emitter.bind(binding.var, with_arguments(value, [whole]))
        else:
            emitter.bindings.append(binding)


def _region_function(region: Region, name: str) -> Any:
    emitter = Emitter(relax.BlockBuilder())
    for binding in region.bindings:
        if is_glue(binding):
            emitter.bindings.append(binding)
            continue
        operands = Region.of([binding]).inputs
        pattern = str(op_name(binding.value)).replace("relax.", "tensorrt.", 1)
        composite = _function(operands, [binding], [binding.var]).with_attr("Composite", pattern)
        local = relax.Var("composite", composite.ty)
        emitter.bindings.append(relax.VarBinding(local, composite))
        emitter.bind(binding.var, relax.Call(local, operands))
    function = _function(region.inputs, emitter.bindings, region.outputs)
    return function.with_attrs({"Codegen": "tensorrt", "global_symbol": name})


def _function(inputs: Sequence[Expr], bindings: Sequence[Binding], outputs: Sequence[Expr]) -> Any:
    """A function of its own variables, which shares none with the block that they came from."""
    fresh = {var: relax.Var(var.name, var.ty) for var in inputs}
    builder, body = relax.BlockBuilder(), []
    for binding in bindings:
        fresh[binding.var] = relax.DataflowVar(binding.var.name, binding.var.ty)
        value = substituted(binding.value, fresh)
        body.append(relax.VarBinding(fresh[binding.var], builder.normalize(value)))
    results = [fresh[var] for var in outputs]
    packed = builder.normalize(relax.Tuple(results) if results[1:] else results[0])
    result = relax.Var("result", packed.ty)
    block = relax.DataflowBlock([*body, relax.VarBinding(result, packed)])
    return relax.Function([fresh[var] for var in inputs], sequence([block], result))
