"""Quantisation steps, as the arithmetic that defines them."""

import numpy as np
from tvm.relax import op as R

from harness.compiler.dataflow import Expr, constant
from harness.compiler.importer.node import Node, converts


def _parameter(node: Node, index: int, dtype: str) -> Expr:
    """A scale or zero point, for the whole tensor, an axis or blocks, made to broadcast."""
    values, shape = node.astype(node[index], dtype), node.shape()
    if np.prod(node.shape(index)) == 1:
        return node.reshape(values, ())
    axis = node.axis(1)
    if block := node.attr("block_size", 0):
        return R.take(values, constant(np.arange(shape[axis]) // block), axis)
    return node.along(values, axis, len(shape))


@converts("QuantizeLinear")
def quantize_linear(node: Node) -> Expr:
    steps = R.round(R.divide(node.astype(node[0], "float32"), _parameter(node, 1, "float32")))
    if node.has(2):
        steps = R.add(steps, _parameter(node, 2, "float32"))
    limits = np.iinfo(node.out_dtype())
    low, high = node.number(limits.min, "float32"), node.number(limits.max, "float32")
    return node.astype(R.minimum(R.maximum(steps, low), high), node.out_dtype())


@converts("DequantizeLinear")
def dequantize_linear(node: Node) -> Expr:
    steps = node.astype(node[0], "float32")
    if node.has(2):
        steps = R.subtract(steps, _parameter(node, 2, "float32"))
    return node.astype(R.multiply(steps, _parameter(node, 1, "float32")), node.out_dtype())
