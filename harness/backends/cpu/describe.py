"""The nodes of the model, and the FLOPs, behind each kernel of a lowered module."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from tvm.ir import IRModule

from harness.frontend.importer import Origin
from harness.support.relax.dataflow import all_bindings
from harness.support.relax.exprs import is_kernel_call
from harness.support.relax.origins import numbers_in
from harness.support.sizes import at_optimum
from harness.transforms.fused_op import FusedOp

_MACS = "harness.products"


def with_macs(function: Any, fused_ops: Sequence[FusedOp]) -> Any:
    count = sum(math.prod(fused.shape) * fused.k_size for fused in fused_ops)
    return function.with_attr(_MACS, str(max(at_optimum(count), 1)))


def describe_kernels(module: IRModule, numbered: Sequence[Origin]) -> dict[str, Any]:
    """A node that lies in several kernels shares its FLOPs out by their multiply-adds."""
    launches = [b for b in all_bindings(module["main"].body) if is_kernel_call(b.value)]
    described: dict[str, Any] = {}
    claims: dict[int, Counter[str]] = defaultdict(Counter)
    for binding in launches:
        kernel = binding.value.args[0]
        entry = described.setdefault(kernel.name_hint, {"nodes": [], "flops": 0})
        for number in numbers_in(binding.var.name):
            if numbered[number].node not in entry["nodes"]:
                entry["nodes"].append(numbered[number].node)
            claims[number][kernel.name_hint] += int(module[kernel].attrs.get(_MACS, 1))
    for number, shares in claims.items():
        flops, macs = numbered[number].flops, shares.total()
        for name, share in shares.items():
            part = flops * share // macs
            described[name]["flops"] += part
            flops, macs = flops - part, macs - share
    return described
