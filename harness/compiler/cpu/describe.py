"""The nodes of the model, and the FLOPs, behind each kernel of a lowered module."""

from collections.abc import Sequence
from typing import Any

from tvm.ir import IRModule

from harness.compiler.dataflow import all_bindings, is_kernel_call
from harness.compiler.importer import Origin
from harness.compiler.lowering.tir import LAYER
from harness.compiler.origins import numbers_in


def describe_kernels(module: IRModule, numbered: Sequence[Origin]) -> dict[str, Any]:
    launches = [b for b in all_bindings(module["main"].body) if is_kernel_call(b.value)]
    described: dict[str, Any] = {}
    claims: dict[int, tuple[bool, str]] = {}
    for binding in launches:
        kernel, numbers = binding.value.args[0], numbers_in(binding.var.name)
        entry = described.setdefault(kernel.name_hint, {"nodes": [], "flops": 0})
        entry["nodes"] += [numbered[number].node for number in numbers]
        # A node's transposes may lie in other kernels. Its FLOPs go to the layer that it starts.
        for number in numbers:
            starts = number == numbers[0] and LAYER in module[kernel].attrs
            if number not in claims or (starts and not claims[number][0]):
                claims[number] = starts, kernel.name_hint
    for number, (_, name) in claims.items():
        described[name]["flops"] += numbered[number].flops
    return described
