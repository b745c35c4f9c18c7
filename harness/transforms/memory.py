"""From calls of kernels to the virtual machine's instructions, with all memory set aside once.

`workspace()` allocates; `main(*inputs, *workspace)` only computes, always at the same addresses.
That is what lets a CUDA graph record it, and it keeps sessions from sharing a pool.
"""

from typing import Any

from tvm import relax
from tvm.ir import IRModule

from harness.artifact.manifest import SYNCHRONISE
from harness.support.relax.dataflow import map_branches, sequence
from harness.support.relax.exprs import Expr, op_name
from harness.transforms.dependencies import is_straight, plan_dependencies


def plan_memory(module: IRModule, on_gpu: bool) -> IRModule:
    passes = relax.transform
    in_program_order = (
        passes.CallTIRRewrite(),
        passes.StaticPlanBlockMemory(),
        passes.LowerAllocTensor(),
    )
    for transform in (
        passes.ToNonDataflow(),
        passes.RemovePurityChecking(),
        *([plan_dependencies] if on_gpu and is_straight(module) else in_program_order),
        lambda module: _lift_allocations(module, on_gpu),
        passes.LowerRuntimeBuiltin(),
        passes.ComputePrimValue(),
        passes.VMShapeLower(),
        passes.AttachGlobalSymbol(),
    ):
        module = transform(module)
    return module


def _lift_allocations(module: IRModule, on_gpu: bool) -> IRModule:
    builder, main, allocations = relax.BlockBuilder(module), module["main"], []

    def lift(body: Expr) -> Expr:
        kept = []
        for binding in (binding for block in body.blocks for binding in block.bindings):
            if _is_static_allocation(binding.value):
                allocations.append(binding)
                continue
            if on_gpu and isinstance(binding.value, relax.If):
                # The machine reads a condition on the default stream, which does not wait for ours.
                wait = builder.normalize(relax.Call(relax.ExternFunc(SYNCHRONISE), []))
                kept.append(relax.VarBinding(relax.Var("waited", wait.ty), wait))
            kept.append(map_branches(binding, lift))
        return sequence([relax.BindingBlock(kept)], body.body)

    body = lift(main.body)
    parameters = [*main.params, *(binding.var for binding in allocations)]
    name = module.get_global_var("main")
    builder.update_func(name, relax.Function(parameters, body, main.ret_ty, False, main.attrs))
    fresh = [relax.VarBinding(relax.Var("storage", b.var.ty), b.value) for b in allocations]
    storages = builder.normalize(relax.Tuple([binding.var for binding in fresh]))
    workspace = relax.Function([], sequence([relax.BindingBlock(fresh)], storages), is_pure=False)
    builder.add_func(workspace.with_attr("global_symbol", "workspace"), "workspace")
    return builder.get()


def _is_static_allocation(expr: Any) -> bool:
    return op_name(expr) == "relax.memory.alloc_storage" and all(
        hasattr(size, "value") for size in expr.args[0].values
    )
