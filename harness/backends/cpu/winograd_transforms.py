"""The arithmetic of Winograd's F(4x4, 3x3): in float32, and exactly in integers.

Values travel as float32 vectors of the same bits. A word of an input holds `depth` channels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from tvm import tirx
from tvm.script.ir_builder import tirx as T

from harness.backends.cpu.dots import Dot, choose_dot, viewed
from harness.backends.cpu.target import Cpu
from harness.backends.cpu.vectors import Vectors, zero_point
from harness.ops.dtypes import BYTES
from harness.transforms.arithmetic import opaque, wrapping
from harness.transforms.fused_op import Convolution, View
from harness.transforms.tir import KernelWriter

# Interpolating at 0, ±A, ±B and infinity. These lose about a third of what ±1 and ±2 would.
_A, _B = 0.625, 1.5
# At ±1 and ±2, times 24. The last row leaves a factor of 4 to `backward`, and so fits 16 bits.
_WHOLE = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]])
# So sums come out 24² = 9 * 2⁶ times too large, modulo 2³². Only the 2⁶ costs any bits.
_NINTH, _LOST_BITS = pow(9, -1, 2**32), 6


@dataclass(frozen=True)
class Floats:
    """`direct_depth` is the channels that an instruction takes without Winograd's method."""

    direct_depth: int = 1
    depth = 1
    dot = Dot("float32", T.fma)

    def weights(self, weights: np.ndarray) -> np.ndarray:
        points = np.array([0, _A, -_A, _B, -_B])
        spreads = np.prod(points[:, None] - points + np.eye(len(points)), axis=1)
        matrix = np.vstack([points[:, None] ** np.arange(3) / spreads[:, None], [0, 0, 1]])
        return _on_both_axes(matrix, weights).reshape(-1, weights.shape[3]).astype(np.float32)

    def read(self, writer: KernelWriter, x: View, vectors: Vectors, *position: Any) -> Any:
        return vectors.read(writer, x, *position)

    def forward(self, d: Sequence[Any], vectors: Vectors) -> list[Any]:
        def fma(factor: float, x: Any, y: Any) -> Any:
            return T.fma(vectors.splat(factor), x, y)

        return _forward(d, _A, _B, fma)

    def backward(self, m: Sequence[Any], vectors: Vectors) -> list[Any]:
        even, odd = ([T.bind(op(m[n], m[n + 1])) for n in (1, 3)] for op in (tirx.Add, tirx.Sub))

        def mixed(power: int, pair: list[Any], start: Any = None) -> Any:
            a, b = vectors.splat(_A**power), vectors.splat(_B**power)
            return T.fma(a, pair[0], b * pair[1] if start is None else T.fma(b, pair[1], start))

        return [m[0] + even[0] + even[1], mixed(1, odd), mixed(2, even), mixed(3, odd, m[5])]

    def result(self, value: Any, vectors: Vectors) -> Any:
        return value


@dataclass(frozen=True)
class Integers:
    """Bytes grow at most a hundredfold, which int16 holds. The int32 sums may wrap on the way."""

    dot: Dot
    direct_depth: int
    depth = 2

    def weights(self, weights: np.ndarray) -> np.ndarray:
        return self.dot.words(_on_both_axes(_WHOLE, weights))

    def read(self, writer: KernelWriter, x: View, vectors: Vectors, *position: Any) -> Any:
        pairs, place = Vectors(1, 2 * vectors.lanes), x.layout.index(*position)
        value = opaque(pairs.cast(tirx.BufferLoad(writer[x.base], pairs.span(place)), "int16"))
        return viewed(value - pairs.splat(zero_point(writer, x, "int16")), "float32")

    def forward(self, d: Sequence[Any], vectors: Vectors) -> list[Any]:
        def fma(factor: float, x: Any, y: Any) -> Any:
            return opaque(x * tirx.const(int(factor), "int16") + y)

        return [viewed(x, "float32") for x in _forward([viewed(x, "int16") for x in d], 1, 2, fma)]

    def backward(self, m: Sequence[Any], vectors: Vectors) -> list[Any]:
        add, subtract = (partial(wrapping, op, on_gpu=False) for op in (tirx.Add, tirx.Sub))
        m = [viewed(x, "int32") for x in m]
        even, odd = ([T.bind(op(m[n], m[n + 1])) for n in (1, 3)] for op in (add, subtract))
        results = (
            add(add(m[0], even[0]), even[1]),
            add(odd[0], odd[1] << 1),
            add(even[0], even[1] << 2),
            add(add(odd[0], odd[1] << 3), m[5] << 2),
        )
        return [viewed(x, "float32") for x in results]

    def result(self, value: Any, vectors: Vectors) -> Any:
        ninth = vectors.splat(tirx.const(_NINTH, "int32"))
        scaled = wrapping(tirx.Mul, viewed(value, "int32"), ninth, on_gpu=False)
        return vectors.cast(scaled >> _LOST_BITS, "float32")


def transforms_for(anchor: Convolution, cpu: Cpu) -> Floats | Integers | None:
    """None where neither gives the right result."""
    x, weights = anchor.x, anchor.weights
    if x.dtype not in BYTES:
        # The sums of a quantised model's integers must be exact.
        is_whole = np.array_equal(weights, np.round(weights))
        if is_whole or not np.isfinite(weights).all():
            return None
        return Floats(2 if x.is_narrow and "bf16" in cpu.extensions else 1)
    channels, columns = weights.shape[2:]
    if cpu.machine != "x86_64" or channels % 2 or min(channels, columns) < 8:
        return None
    limits = np.iinfo(x.dtype)
    largest = 255 if isinstance(x.zero, View) else max(limits.max - x.zero, x.zero - limits.min)
    if largest * np.abs(weights).sum((0, 1, 2), float).max() >= 2 ** (31 - _LOST_BITS):
        return None
    if np.abs(weights).max() * np.abs(_WHOLE).sum(1).max() ** 2 >= 2**15:
        return None
    direct = choose_dot(cpu, x.dtype, weights)
    return Integers(choose_dot(cpu, "int16", weights), direct.depth)


def _on_both_axes(matrix: np.ndarray, weights: np.ndarray) -> np.ndarray:
    result = np.kron(matrix, matrix) @ weights.reshape(9, -1).astype(float)
    return result.reshape(-1, *weights.shape[2:])


def _forward(d: Sequence[Any], a: float, b: float, fma: Callable[..., Any]) -> list[Any]:
    ends = [fma((a * b) ** 2, d[n], fma(-(a**2) - b**2, d[n + 2], d[n + 4])) for n in (0, 1)]
    middle = []
    for point, other in ((a, b), (b, a)):
        even, odd = (T.bind(fma(-(other**2), d[n], d[n + 2])) for n in (2, 1))
        middle += [fma(point, odd, even), fma(-point, odd, even)]
    return [ends[0], *middle, ends[1]]
