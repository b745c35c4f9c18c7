"""Dot products: each 32-bit lane adds the products of several narrow elements to its sum.

None can saturate. Sums are int32 for integers, and travel as float32 vectors of the same bits.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tvm import tirx
from tvm.script.ir_builder import tirx as T

from harness.backends.cpu.target import Cpu
from harness.ops.dtypes import BYTES, byte_size
from harness.transforms.arithmetic import converted, wrapping

EXTENSION = "harness.extension"  # A kernel's attribute: the extension of the CPU that it uses.


@dataclass(frozen=True)
class Dot:
    """`dtype` is the activations'. `multiply_add` takes their words, the weights', and the sums.

    It needs `spare` registers of its own.
    """

    dtype: str
    multiply_add: Callable[[Any, Any, Any], Any]
    extension: str | None = None
    spare: int = 0

    @property
    def depth(self) -> int:
        return 4 // byte_size(self.dtype)

    @property
    def unrolls(self) -> bool:
        """Unrolled, LLVM would reorder separate additions until the registers spill."""
        return not self.spare

    def in_scope(self) -> AbstractContextManager[Any]:
        """For the code that uses it."""
        if self.extension != "bf16":
            return nullcontext()
        return T.attr(0, "pragma_import_llvm", Path(__file__).with_name("bfloat16.ll").read_text())

    def to_bfloat16(self, value: Any) -> Any:
        """By one instruction, where there is one. Like the dot product, it drops denormals."""
        if self.extension != "bf16" or _bits(value) != 512:
            return converted(value, "bfloat16")
        return viewed(tirx.call_pure_extern("uint16x16", "harness_to_bfloat16", value), "bfloat16")

    def words(self, weights: np.ndarray) -> np.ndarray:
        """From [taps, channels, columns] to [taps * words, columns]."""
        _, channels, columns = weights.shape
        if self.dtype == "bfloat16":
            narrow = (weights.view(np.uint32) >> 16).astype(np.uint16)
        else:
            narrow = weights.astype(np.int16 if self.depth == 2 else np.int8)
        whole = np.pad(narrow, [(0, 0), (0, -channels % self.depth), (0, 0)])
        deep = whole.reshape(-1, self.depth, columns).transpose(0, 2, 1)
        return np.ascontiguousarray(deep).view(np.int32)[..., 0]


def choose_dot(cpu: Cpu, dtype: str, weights: np.ndarray) -> Dot:
    """For activations of `dtype`. Weights that do not fit int8 take 16 bits."""
    is_x86 = cpu.machine == "x86_64"
    if dtype == "bfloat16":
        if "bf16" not in cpu.extensions:
            return Dot(dtype, _bfloat16_by_halves, spare=5)
        return Dot(dtype, partial(_imported, "dpbf16ps" if is_x86 else "bfdot"), "bf16")
    are_bytes = dtype in BYTES and weights.min() >= -128 and weights.max() <= 127
    if "vnni" in cpu.extensions:
        name, kind = ("vpdpbusd", "uint8") if are_bytes else ("vpdpwssd", "int16")
        return Dot(kind, partial(_vnni, name, kind), "vnni")
    if "dotprod" in cpu.extensions and are_bytes:
        return Dot("int8", _sdot, "dotprod")
    return Dot("int16", _pmaddwd, spare=1) if is_x86 else Dot("int16", _int16_by_halves, spare=5)


def viewed(x: Any, dtype: str) -> Any:
    """The same bits, as a vector of another element type."""
    lanes = x.ty.dtype.bits * x.ty.dtype.lanes // (8 * byte_size(dtype))
    return tirx.reinterpret(dtype if lanes == 1 else f"{dtype}x{lanes}", x)


def _call(name: str, like: Any, *operands: Any) -> Any:
    return tirx.call_llvm_pure_intrin(str(like.ty.dtype), f"llvm.{name}", *operands)


def _bits(x: Any) -> int:
    return 32 * x.ty.dtype.lanes


def _vnni(name: str, dtype: str, left: Any, right: Any, sums: Any) -> Any:
    operands = viewed(sums, "int32"), viewed(left, dtype), viewed(right, dtype)
    return viewed(_call(f"x86.avx512.{name}.{_bits(sums)}", left, *operands), "float32")


def _pmaddwd(left: Any, right: Any, sums: Any) -> Any:
    name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[_bits(sums)]
    products = _call(f"x86.{name}", left, viewed(left, "int16"), viewed(right, "int16"))
    return viewed(wrapping(tirx.Add, viewed(sums, "int32"), products, on_gpu=False), "float32")


def _sdot(left: Any, right: Any, sums: Any) -> Any:
    operands = viewed(sums, "int32"), viewed(left, "int8"), viewed(right, "int8")
    return viewed(_call("aarch64.neon.sdot", left, *operands), "float32")


def _imported(name: str, left: Any, right: Any, sums: Any) -> Any:
    return tirx.call_pure_extern(
        str(sums.ty.dtype), f"harness_{name}_{_bits(sums)}", left, right, sums
    )


def _int16_by_halves(left: Any, right: Any, sums: Any) -> Any:
    def low(x: Any) -> Any:
        return viewed(viewed(x, "uint32") << 16, "int32") >> 16

    total = viewed(sums, "int32") + low(left) * low(right) + (left >> 16) * (right >> 16)
    return viewed(total, "float32")


def _bfloat16_by_halves(left: Any, right: Any, sums: Any) -> Any:
    for half in (lambda x: x << 16, lambda x: x >> 16 << 16):
        factors = (viewed(half(viewed(x, "uint32")), "float32") for x in (left, right))
        sums = _call("fmuladd", sums, *factors, sums)
    return sums
