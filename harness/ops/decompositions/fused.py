"""ONNX Runtime's fusions of a convolution, a matmul or a bias with an activation."""

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from harness.ops.builder import MICROSOFT, Builder, decomposes
from harness.ops.decompositions.experimental import SCALED_CURVES, scaled_curve
from harness.ops.registry import lookup, op_of


def channels_first(
    g: Builder, x: ir.Value, apply: Callable[[ir.Value], ir.Value], is_last: bool = True
) -> ir.Value:
    """Layout propagation removes these transposes."""
    if not is_last:
        return apply(x)
    last = g.rank(x) - 1
    return g.transpose(apply(g.transpose(x, 0, last, *range(1, last))), 0, *range(2, last + 1), 1)


def _activated(g: Builder, x: ir.Value, parameters: Sequence[float]) -> ir.Value:
    """`parameters` are the activation's attributes, in their order."""
    if not (name := g.attr("activation")):
        return x
    if name == "Clip":
        return g.clip(x, *parameters)
    if name in SCALED_CURVES:
        return scaled_curve(g, name, x, *parameters[:2])
    if (op := lookup(name).elementwise) is None:
        g.refuse(f"its activation {name} is not implemented.")
    names = op.attributes(lambda name, default: default)
    return g.formula(op.name, x, **dict(zip(names, parameters, strict=False)))


@decomposes("Gelu BiasGelu", MICROSOFT)
def gelu(g: Builder) -> ir.Value:
    return g.formula("gelu", g.plus(g[0], g[1]))


@decomposes("FastGelu", MICROSOFT)
def fast_gelu(g: Builder) -> ir.Value:
    return g.formula("gelu_tanh", g.plus(g[0], g[1]))


@decomposes("GemmFastGelu", MICROSOFT)
def gemm_fast_gelu(g: Builder) -> ir.Value:
    return g.formula("gelu_tanh", g.plus(g.op("MatMul", g[0], g[1]), g[2]))


@decomposes("QuickGelu", MICROSOFT)
def quick_gelu(g: Builder) -> ir.Value:
    return g.formula("Swish", g[0], alpha=g.attr("alpha", 1.702))


@decomposes("BiasSplitGelu", MICROSOFT)
def bias_split_gelu(g: Builder) -> ir.Value:
    left, right = g.split(g.plus(g[0], g[1]), -1, [g.shape(g[1])[0] // 2] * 2)
    return g.op("Mul", left, g.formula("gelu", right))


@decomposes("BiasAdd", MICROSOFT)
def bias_add(g: Builder) -> ir.Value:
    return g.plus(*g.inputs(3))


@decomposes("BiasSoftmax", MICROSOFT)
def bias_softmax(g: Builder) -> ir.Value:
    """Over all the axes from `axis` on."""
    shape = g.shape(total := g.plus(g[0], g[1]))
    rows = g.reshape(total, -1, math.prod(shape[g.attr("axis", 1) :]))
    return g.reshape(g.op("Softmax", rows, axis=1), *shape)


@decomposes("FusedConv NhwcFusedConv NhwcConv", MICROSOFT)
def fused_conv(g: Builder) -> ir.Value:
    x, weights, bias, residual = g.inputs(4)
    if op_of(g.node).endswith(".NhwcConv"):
        weights = g.transpose(weights, 0, g.rank(weights) - 1, *range(1, g.rank(weights) - 1))
    attributes, is_last = g.attributes("activation", "activation_params"), "Nhwc" in op_of(g.node)
    result = channels_first(g, x, lambda x: g.op("Conv", x, weights, bias, **attributes), is_last)
    return _activated(g, g.plus(result, residual), g.attr("activation_params", ()))


@decomposes("NhwcMaxPool", MICROSOFT)
def max_pool(g: Builder) -> ir.Value:
    """In float, since only later opsets pool bytes."""

    def pooled(x: ir.Value) -> ir.Value:
        return g.cast(g.op("MaxPool", g.cast(x, ir.DataType.FLOAT), **g.attributes()), x.dtype)

    return channels_first(g, g[0], pooled)


@decomposes("FusedGemm", MICROSOFT)
def fused_gemm(g: Builder) -> ir.Value:
    names = [f"activation_{name}" for name in ("alpha", "beta", "gamma")]
    result = g.op("Gemm", *g.inputs(3), **g.attributes("activation", *names))
    given = {name.removeprefix("activation_"): g.attr(name) for name in names}
    op = lookup(g.attr("activation", "")).elementwise
    own = (
        op.attributes(lambda name, default: default if given[name] is None else given[name])
        if op
        else given
    )
    return _activated(g, result, list(own.values()))


@decomposes("FusedMatMul TransposeMatMul", MICROSOFT)
def fused_matmul(g: Builder) -> ir.Value:
    def transposed(x: ir.Value, side: str) -> ir.Value:
        *batch, rows, columns = range(max(g.rank(x), 2))
        if g.attr(f"transBatch{side}"):
            *batch, rows = (*batch[1:], rows, 0)
        last = (columns, rows) if g.attr(f"trans{side}") else (rows, columns)
        return g.transpose(x, *batch, *last) if g.rank(x) > 1 else x

    result, alpha = g.op("MatMul", *map(transposed, g.inputs(2), "AB")), g.attr("alpha", 1.0)
    return result if alpha == 1 else g.op("Mul", result, alpha)
