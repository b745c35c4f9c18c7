"""A kernel's working memory: on the stack, or its thread's own, which the runtime sets aside."""

import math
from typing import Any

from tvm.ir import IRModule, PointerType, PrimType
from tvm.script.ir_builder import tirx as T

_BYTES = "harness.scratch_bytes"


def local(count: int, dtype: str = "float32") -> Any:
    """On the stack, or in registers. TVM would call its allocator, or align to only 16 bytes."""
    on_the_stack = {"disable_lower_builtin": True}
    lines = T.alloc_buffer((math.ceil(count / 16),), f"{dtype}x16", annotations=on_the_stack)
    return T.decl_buffer((count,), dtype, data=lines.data)


def scratch(floats: int, start: int = 0) -> Any:
    """For use within a parallel loop. Give the kernel `with_scratch` as well."""
    address = T.call_extern(PointerType(PrimType("float32"), "global"), "harness_scratch", start)
    return T.decl_buffer((floats,), "float32", data=T.bind(address))


def is_stale(key: Any) -> Any:
    """Whether this thread's scratch memory was filled for another key, or for none.

    The loop must have several tasks, or TVM removes it.
    """
    return T.call_extern("int32", "harness_holds", key) == 0


def with_scratch(function: Any, floats: int) -> Any:
    return function.with_attr(_BYTES, 4 * floats)


def scratch_bytes(module: IRModule) -> int:
    return max(int(f.attrs[_BYTES]) if _BYTES in f.attrs else 0 for f in module.functions.values())
