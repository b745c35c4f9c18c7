"""Letting each kernel start, and fetch its weights, while the one before it still runs."""

import re

from tvm import tirx
from tvm.ir import IRModule

_STARTS_EARLY = {"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]}
_GENERATED_KERNEL = re.compile(r'extern "C" __global__[^;{]*\{(?!\s*harness::launch)')


def starting_early(module: IRModule) -> IRModule:
    """Its source must go through `with_waits`."""
    module = module.clone()
    for name, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc):
            module[name] = function.with_attr(_STARTS_EARLY)
    return module


def with_waits(source: str) -> str:
    """Our templates wait on their own. With `__restrict__`, a load could move above the wait."""
    source = source.replace(" __restrict__", "")
    return _GENERATED_KERNEL.sub(r"\g<0>\n  harness::wait_for_earlier_kernels();", source)
