"""Channels as vectors: covering an axis with them, and a layer's steps and store."""

import math
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from harness.compiler.lowering.arithmetic import maximum, minimum, opaque, softplus
from harness.compiler.lowering.layers import CHANNEL_GROUP, Earlier, Layer, View
from harness.compiler.lowering.tir import KernelWriter


@dataclass(frozen=True)
class Vectors:
    """The last vector steps back to end with the axis, so there is no remainder to mask."""

    channels: int
    lanes: int

    @classmethod
    def covering(cls, channels: int, widest: int, groups: int = 1) -> "Vectors":
        lanes = min(widest, 2 ** int(math.log2(channels)))
        if groups > 1 and channels % lanes and channels * groups % CHANNEL_GROUP == 0:
            # A vector that starts anywhere could straddle two of a view's groups of channels.
            lanes = math.gcd(channels, lanes)
        return cls(channels, lanes)

    @property
    def count(self) -> int:
        return math.ceil(self.channels / self.lanes)

    def start(self, index: Any) -> Any:
        least = min if isinstance(index, int) else T.min
        return least(index * self.lanes, self.channels - self.lanes)

    def splat(self, value: Any) -> Any:
        value = tirx.const(value, "float32") if isinstance(value, int | float) else value
        return value if self.lanes == 1 else tirx.Broadcast(value, self.lanes)

    def span(self, start: Any, stride: int = 1) -> list[Any]:
        return [start if self.lanes == 1 else tirx.Ramp(start, stride, self.lanes)]

    def cast(self, vector: Any, dtype: str) -> Any:
        return vector.astype(dtype if self.lanes == 1 else f"{dtype}x{self.lanes}")

    def load(self, buffer: Any, start: Any, stride: int = 1) -> Any:
        if stride == 0:
            return self.splat(buffer[start].astype("float32"))
        return self.cast(tirx.BufferLoad(buffer, self.span(start, stride)), "float32")

    def read(self, writer: KernelWriter, view: View, *position: Any) -> Any:
        return self.load(writer[view.base], view.layout.index(*position), view.layout.stride(-1))

    def finish(
        self, writer: KernelWriter, layer: Layer, value: Any, row: Any, channel: Any
    ) -> None:
        """Apply the layer's steps to a vector of its core's result, and store it."""
        self.store(writer, layer, self.stepped(writer, layer, value, row, channel), row, channel)

    def stepped(
        self, writer: KernelWriter, layer: Layer, value: Any, row: Any, channel: Any
    ) -> Any:
        values = [T.bind(value)]
        for step in layer.steps:
            operands = [
                values[x.index]
                if isinstance(x, Earlier)
                else T.bind(self.read(writer, x, row, channel))
                if isinstance(x, View)
                else self.splat(x)
                for x in step.operands
            ]
            result = self._apply(step.op, *map(opaque, operands))
            # TVM's analyser fails on a named vector of booleans.
            values.append(result if step.op in ("less", "greater") else T.bind(result))
        return values[-1]

    def store(self, writer: KernelWriter, layer: Layer, value: Any, row: Any, channel: Any) -> None:
        for result in layer.results:
            place = self.span(result.layout.index(row, channel), result.layout.stride(1))
            T.buffer_store(writer[result.base], self.cast(value, result.dtype), place)

    def _apply(self, op: str, x: Any, *others: Any) -> Any:
        number = self.splat
        match op:
            case "astype":
                return self.cast(self.cast(x, "float16"), "float32")
            case "relu":
                return maximum(x, number(0), on_gpu=False)
            case "maximum":
                return maximum(x, others[0], on_gpu=False)
            case "minimum":
                return minimum(x, others[0], on_gpu=False)
            case "leakyrelu":
                return tirx.Select(x < number(0), x * others[0], x)
            case "negative":
                return x * number(-1)
            case "softplus":
                return softplus(x, number)
            case "gelu":
                return x * (T.erf(x * number(0.5**0.5)) * number(0.5) + number(0.5))
            case "gelu_tanh":
                inner = x * (x * x * number(0.044715) + number(1))
                return x * T.sigmoid(inner * number(2 * math.sqrt(2 / math.pi)))
        return _DIRECT[op](x, *others)


_DIRECT = {
    "abs": T.abs,
    "add": tirx.Add,
    "divide": tirx.Div,
    "erf": T.erf,
    "exp": T.exp,
    "greater": tirx.GT,
    "less": tirx.LT,
    "multiply": tirx.Mul,
    "sigmoid": T.sigmoid,
    "sqrt": T.sqrt,
    "subtract": tirx.Sub,
    "tanh": T.tanh,
    "where": tirx.Select,
}
