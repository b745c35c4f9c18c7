"""Products, convolutions, pooling and resizing."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from harness import resampling
from harness.host.program import Call, computes


@computes("MatMul")
def matmul(call: Call, a: Any, b: Any) -> Any:
    return a @ b


@computes("Einsum")
def einsum(call: Call, *operands: Any) -> Any:
    return np.einsum(call.attr("equation"), *operands, optimize=True)


@computes("Gemm")
def gemm(call: Call, a: Any, b: Any, c: Any = None) -> Any:
    product = (a.T if call.attr("transA") else a) @ (b.T if call.attr("transB") else b)
    bias = 0 if c is None or not call.attr("beta", 1) else call.attr("beta", 1) * c
    return (call.attr("alpha", 1) * product + bias).astype(a.dtype)


@computes("Det")
def determinant(call: Call, x: Any) -> Any:
    return np.linalg.det(x.astype(float)).astype(x.dtype)


def _settings(call: Call, kernel: Any) -> tuple[Any, Any, Any, Any]:
    """Strides, dilations, the span of the window, and the padding as [before, after]."""
    ones = [1] * len(kernel)
    strides, dilations = (np.array(call.attr(name, ones)) for name in ("strides", "dilations"))
    pads = np.reshape(call.attr("pads", [0, 0] * len(kernel)), (2, -1))
    return strides, dilations, (np.array(kernel) - 1) * dilations + 1, pads


def _windows(call: Call, x: Any, kernel: Any, fill: float) -> Any:
    """[batch, channels, *steps, *kernel]"""
    strides, dilations, spans, pads = _settings(call, kernel)
    if (mode := call.attr("auto_pad", "")).startswith("SAME"):
        total = np.maximum(
            (-(-np.array(x.shape[2:]) // strides) - 1) * strides + spans - x.shape[2:], 0
        )
        pads = np.array([total // 2, total - total // 2])[:: 1 if mode == "SAME_UPPER" else -1]
    padded = np.pad(x, [(0, 0), (0, 0), *pads.T], constant_values=fill)
    windows = sliding_window_view(padded, tuple(spans), tuple(range(2, x.ndim)))
    return windows[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]


def _with_bias(result: Any, bias: Any) -> Any:
    return result if bias is None else result + bias.reshape(-1, *[1] * (result.ndim - 2))


@computes("Conv", sums=True)
def conv(call: Call, x: Any, weights: Any, bias: Any = None) -> Any:
    groups, rank = call.attr("group", 1), x.ndim - 2
    windows = _windows(call, x, weights.shape[2:], 0)
    steps, depth = windows.shape[2 : 2 + rank], math.prod(weights.shape[1:])
    columns = windows.transpose(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    columns = columns.reshape(len(x), groups, depth, math.prod(steps))
    result = weights.reshape(groups, -1, depth) @ columns
    return _with_bias(result.reshape(len(x), len(weights), *steps), bias)


@computes("ConvTranspose", sums=True)
def conv_transpose(call: Call, x: Any, weights: Any, bias: Any = None) -> Any:
    groups, kernel, sizes = call.attr("group", 1), weights.shape[2:], np.array(x.shape[2:])
    strides, dilations, spans, (before, after) = _settings(call, kernel)
    full = (sizes - 1) * strides + spans + call.attr("output_padding", 0)
    result = np.zeros((len(x), groups * weights.shape[1], *full), x.dtype)
    grouped = x.reshape(len(x), groups, len(weights) // groups, math.prod(sizes))
    for tap in np.ndindex(kernel):
        matrix = weights[:, :, *tap].reshape(groups, -1, weights.shape[1]).swapaxes(1, 2)
        starts = tap * dilations
        places = map(slice, starts, starts + (sizes - 1) * strides + 1, strides)
        result[:, :, *places] += (matrix @ grouped).reshape(*result.shape[:2], *sizes)
    return _with_bias(result[:, :, *map(slice, before, full - after)], bias)


@computes("MaxPool", "AveragePool", sums=True)
def pool(call: Call, x: Any) -> Any:
    kernel = call.attr("kernel_shape")
    axes = tuple(range(-len(kernel), 0))
    if call.op == "MaxPool":
        lowest = -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
        return _windows(call, x, kernel, lowest).max(axes)
    ones = np.ones((1, 1, *x.shape[2:]), x.dtype)
    counts = _windows(call, ones, kernel, call.attr("count_include_pad", 0)).sum(axes)
    return _windows(call, x, kernel, 0).sum(axes) / counts


@computes("Resize", "Upsample")
def resize(call: Call, x: Any, *given: Any) -> Any:
    _, scales, sizes = (*([None] * (call.opset < 11)), *given, None, None, None)[:3]
    listed = list(call.attr("axes", range(x.ndim)))
    factors, results = np.ones(x.ndim, np.float32), np.array(x.shape)
    if sizes is None or not sizes.size:
        factors[listed] = call.setting("scales", scales)
        results = (results.astype(np.float32) * factors).astype(int)
    else:
        results[listed] = sizes
        factors = np.divide(results, np.maximum(x.shape, 1), dtype=np.float32)
    if not results.all():
        return np.empty(results, x.dtype)
    rule = resampling.Rule.of(call.attr, call.opset)
    for index, numbers in enumerate(zip(x.shape, results.tolist(), factors.tolist(), strict=True)):
        if not (axis := resampling.Axis(*numbers, (0, 1))).is_unchanged:
            shape = (-1, *[1] * (x.ndim - index - 1))
            if rule.mode == "nearest":
                x = x.take(rule.nearest(axis), index)
            else:
                x = sum(
                    x.take(tap, index) * w.astype(x.dtype).reshape(shape)
                    for tap, w in rule.taps(axis)
                )
    return x
