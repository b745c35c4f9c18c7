"""Random operators, as integer arithmetic on a counter. docs/random.md has the design.

The generator is Squares (Widynski, "Squares: A Fast Counter-Based RNG", 2020). It needs only
wrapping sums and products of uint64, so every opset can write it, and ONNX Runtime can run it.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from harness.ops.builder import Builder
from harness.ops.registry import op_of

FLOAT, DOUBLE, UINT64 = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.UINT64
# Odd, with distinct hexadecimal digits in each half, as the paper asks of a key.
_KEY = 0xC8E4FD154CE32F6D


def _hashed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8])


def draw(g: Builder, state: ir.Value, iterations: Sequence[ir.Value]) -> ir.Value:
    """The node's result. `iterations` are those of the loops around it."""
    op, seed = op_of(g.node), g.attr("seed")
    start = g.op(
        "Add", g.pick(state, 0, int(seed is None)), _hashed(g.node.name if seed is None else seed)
    )
    for depth, iteration in enumerate(iterations):
        start = g.op(
            "Add", start, g.op("Mul", g.reshape(g.cast(iteration, UINT64)), _hashed(depth))
        )
    if op == "Multinomial":
        return _multinomial(g, start)
    dtype = ir.DataType(g.attr("dtype") or (g[0] and g[0].dtype) or FLOAT)
    counters = _counters(g, start, g.attr("shape", ()) if g[0] is None else g[0])
    wide = DOUBLE if dtype == DOUBLE else FLOAT
    result = _uniform(g, counters, wide)
    if op == "Bernoulli":
        return g.cast(g.op("Less", result, g.cast(g[0], wide)), dtype)
    if op.startswith("RandomUniform"):
        shift = g.attr("low", 0.0)
        scale = g.attr("high", 1.0) - shift
    else:  # Box and Muller's transform. ONNX Runtime has no Cos for float64, but it has Sin.
        angle = g.op("Mul", _uniform(g, g.op("Add", counters, _hashed("angle")), wide), 2 * math.pi)
        radius = g.op("Sqrt", g.op("Mul", g.op("Log", g.op("Sub", 1, result)), -2))
        result = g.op("Mul", radius, g.op("Sin", angle))
        shift, scale = g.attr("mean", 0.0), g.attr("scale", 1.0)
    return g.cast(g.op("Add", g.op("Mul", result, scale), shift), dtype)


def _counters(g: Builder, start: ir.Value, like: Any) -> ir.Value:
    """One for each element. `like` is a shape, or a tensor whose shape need not be known yet."""
    if not isinstance(like, ir.Value) or g.opset < 9:
        shape = g.shape(like) if isinstance(like, ir.Value) else like
        return g.op("Add", start, np.arange(math.prod(shape), dtype=np.uint64).reshape(shape))
    if g.opset < 11:
        ones = g.op(
            "ConstantOfShape", g.reshape(g.op("Size", like), 1), value=ir.tensor([1.0], FLOAT)
        )
        indices = g.op("NonZero", ones)
    else:
        indices = g.op("Range", g.integers(0), g.op("Size", like), 1)
    attributes = {"allowzero": 1} if g.opset >= 14 else {}
    shaped = g.op("Reshape", indices, g.op("Shape", like), **attributes)
    return g.op("Add", start, g.cast(shaped, UINT64))


def _uniform(g: Builder, counters: ir.Value, dtype: ir.DataType) -> ir.Value:
    """In [0, 1), with as many of the generator's 32 bits as `dtype` holds."""
    x = first = g.op("Mul", counters, g.constant(_KEY, UINT64))
    second = g.op("Add", first, _KEY)
    for term in (first, second, first):
        x = g.op("Add", g.op("Mul", x, x), term)
        x = g.op("Add", g.op("Div", x, 2**32), g.op("Mul", x, 2**32))  # It swaps the halves.
    bits = 32 if dtype == DOUBLE else 24
    top = g.op("Div", g.op("Add", g.op("Mul", x, x), second), 2 ** (64 - bits))
    return g.op("Mul", g.cast(top, dtype), 2.0**-bits)


def _multinomial(g: Builder, start: ir.Value) -> ir.Value:
    """The first class whose cumulative probability exceeds a uniform draw."""
    chances = g.op("Softmax", g.cast(g[0], FLOAT), axis=1)
    if g.opset < 11:
        classes = g.shape(g[0])[1]
        cumulative = g.op("MatMul", chances, np.tri(classes, dtype=np.float32).T)
    else:
        cumulative = g.op("CumSum", chances, g.integers(1))
    totals = g.op("Gather", cumulative, [-1], axis=1)
    totals = g.op("Tile", totals, [1, g.attr("sample_size", 1)])
    targets = g.op("Mul", _uniform(g, _counters(g, start, totals), FLOAT), totals)
    exceeds = g.op("Greater", g.unsqueeze(cumulative, 1), g.unsqueeze(targets, 2))
    chosen = g.op("ArgMax", g.cast(exceeds, FLOAT), axis=2, keepdims=0)
    return g.cast(chosen, ir.DataType(g.attr("dtype", ir.DataType.INT32)))
