"""Quantisation steps, as the arithmetic that defines them. Those that TensorRT takes stay whole."""

import math
from typing import Any

import numpy as np
from tvm.relax import op as R

from harness.compiler.dataflow import Expr, constant
from harness.compiler.importer.layers import convolved
from harness.compiler.importer.node import Node, converts
from harness.graph.analysis.quantisation import is_symmetric


def _parameter(node: Node, index: int, dtype: str) -> Expr:
    """A scale or zero point, for the whole tensor, an axis or blocks, made to broadcast."""
    values, shape = node.astype(node[index], dtype), node.shape()
    if np.prod(node.shape(index)) == 1:
        return node.reshape(values, ())
    axis = node.axis(1)
    if block := node.attr("block_size", 0):
        return R.take(values, constant(np.arange(shape[axis]) // block), axis)
    return node.along(values, axis, len(shape))


def _symmetric(node: Node, step: Any) -> Expr | None:
    if not is_symmetric(node.source) or not node.shape():
        return None
    size = math.prod(node.shape(1))
    shape, axis = ((), 0) if size == 1 else ((size,), node.axis(1))
    zero = constant(np.zeros(shape, np.int8))
    return step(node[0], node.reshape(node[1], shape), zero, axis, node.out_dtype())


@converts("QuantizeLinear")
def quantize_linear(node: Node) -> Expr:
    if (whole := _symmetric(node, R.quantize)) is not None:
        return whole
    steps = R.round(R.divide(node.astype(node[0], "float32"), _parameter(node, 1, "float32")))
    if node.has(2):
        steps = R.add(steps, _parameter(node, 2, "float32"))
    return _saturated(node, steps)


def _saturated(node: Node, steps: Expr) -> Expr:
    limits = np.iinfo(node.out_dtype())
    low, high = node.number(limits.min, "float32"), node.number(limits.max, "float32")
    return node.astype(R.minimum(R.maximum(steps, low), high), node.out_dtype())


@converts("DequantizeLinear")
def dequantize_linear(node: Node) -> Expr:
    if (whole := _symmetric(node, R.dequantize)) is not None:
        return whole
    steps = node.astype(node[0], "float32")
    if node.has(2):
        steps = R.subtract(steps, _parameter(node, 2, "float32"))
    return node.astype(R.multiply(steps, _parameter(node, 1, "float32")), node.out_dtype())


def _centred(node: Node, index: int, zero: int, axis: int) -> Expr:
    """An integer operand less its zero point, which is one number or one along `axis`."""
    x = node.astype(node[index], "int32")
    return R.subtract(x, _spread(node, zero, "int32", index, axis)) if node.has(zero) else x


def _spread(node: Node, index: int, dtype: str, like: int, axis: int) -> Expr:
    values, rank = node.astype(node[index], dtype), len(node.shape(like))
    if np.prod(node.shape(index)) == 1:
        return node.reshape(values, ())
    return node.along(values, axis % rank, rank) if len(node.shape(index)) == 1 else values


@converts("MatMulInteger")
def integer_product(node: Node) -> Expr:
    return R.matmul(_centred(node, 0, 2, -2), _centred(node, 1, 3, -1))


@converts("ConvInteger")
def integer_convolution(node: Node) -> Expr:
    return convolved(node, _centred(node, 0, 2, 1), _centred(node, 1, 3, 0))


@converts("QLinearMatMul", "QLinearConv")
def quantised_layer(node: Node) -> Expr:
    if node.op == "QLinearConv":
        total = convolved(node, _centred(node, 0, 2, 1), _centred(node, 3, 5, 0))
        if node.has(8):
            total = R.add(total, node.along(node[8], 1, len(node.shape())))
        axes = 1, 1
    else:
        total, axes = R.matmul(_centred(node, 0, 2, -2), _centred(node, 3, 5, -1)), (-2, -1)
    scales = R.multiply(
        _spread(node, 1, "float32", 0, axes[0]), _spread(node, 4, "float32", 3, axes[1])
    )
    factor = R.divide(scales, _spread(node, 6, "float32", 0, axes[0]))
    steps = R.round(R.multiply(node.astype(total, "float32"), factor))
    return _saturated(node, R.add(steps, _spread(node, 7, "float32", 0, axes[0])))
