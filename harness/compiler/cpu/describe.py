"""The nodes of the model, and the FLOPs, behind each kernel of a lowered module."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from tvm.ir import IRModule

from harness.compiler.dataflow import all_bindings, is_kernel_call
from harness.compiler.importer import Origin
from harness.compiler.lowering.layers import Convolution, Layer, Product
from harness.compiler.origins import numbers_in

_PRODUCTS = "harness.products"


def with_products(function: Any, layers: Sequence[Layer]) -> Any:
    def depth(core: object) -> int:
        if isinstance(core, Convolution):
            return math.prod(core.weights.shape[:3])
        return core.a.shape[2] if isinstance(core, Product) else 1

    count = sum(math.prod(layer.shape) * depth(layer.core) for layer in layers)
    return function.with_attr(_PRODUCTS, str(count))


def describe_kernels(module: IRModule, numbered: Sequence[Origin]) -> dict[str, Any]:
    """A node that lies in several kernels shares its FLOPs out by their multiply-adds."""
    launches = [b for b in all_bindings(module["main"].body) if is_kernel_call(b.value)]
    described: dict[str, Any] = {}
    claims: dict[int, Counter[str]] = defaultdict(Counter)
    for binding in launches:
        kernel = binding.value.args[0]
        entry = described.setdefault(kernel.name_hint, {"nodes": [], "flops": 0})
        for number in numbers_in(binding.var.name):
            entry["nodes"].append(numbered[number].node)
            claims[number][kernel.name_hint] += int(module[kernel].attrs.get(_PRODUCTS, 1))
    for number, shares in claims.items():
        flops, products = numbered[number].flops, shares.total()
        for name, share in shares.items():
            part = flops * share // products
            described[name]["flops"] += part
            flops, products = flops - part, products - share
    return described
