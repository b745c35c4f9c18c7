"""Col2Im and DeformConv, as gathers."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from tvm.relax import op as R

from harness.frontend.importer.node import Node, converts
from harness.frontend.importer.norms import widened
from harness.ops.window import Window
from harness.support.relax.exprs import Expr, constant, dtype_of


@converts("Col2Im")
def columns_to_image(node: Node) -> Expr:
    """A pixel is under each tap of at most one window. Where there is none, it reads a zero."""
    batch, channels, *sizes = node.out_shape()
    at = Window.of_onnx(node.attr, node.attr_or_input("block_shape", 2), sizes).positions()
    _, taps, windows = at.shape
    if windows != node.shape()[2]:
        node.refuse(f"it is given {node.shape()[2]} blocks, and its image has {windows}.")
    tap, window = np.nonzero(((at.T >= 0) & (sizes > at.T)).all(-1).T)
    sources = np.full((taps, math.prod(sizes)), taps * windows, np.int32)
    sources[tap, np.ravel_multi_index(tuple(at[:, tap, window]), sizes)] = tap * windows + window
    columns = node.reshape(widened(node, node[0]), (batch * channels, taps * windows))
    total = R.sum(R.take(node.pad(columns, [(0, 0), (0, 1)]), constant(sources), 1), 1)
    return node.reshape(node.astype(total, node.dtype()), node.out_shape())


@converts("DeformConv")
def deformable_convolution(node: Node) -> Expr:
    (batch, channels, *sizes), (outputs, _, *kernel) = node.shape(), node.shape(1)
    groups, fields = node.attr("group", 1), node.attr("offset_group", 1)
    undeformed = Window.of_onnx(node.attr, kernel, sizes).positions().reshape(len(sizes), -1)
    offsets = node.reshape(
        widened(node, node[2]), (batch, fields, math.prod(kernel), len(sizes), -1)
    )
    points = (batch, fields, 1, undeformed.shape[1])
    at = [
        R.add(
            node.reshape(node.slice(offsets, 3, axis, axis + 1), points),
            node.number(start, dtype_of(offsets)),
        )
        for axis, start in enumerate(undeformed)
    ]
    planes = node.reshape(
        widened(node, node[0]), (batch, fields, channels // fields, math.prod(sizes))
    )
    samples = _interpolated(node, planes, sizes, at, (*points[:2], channels // fields, points[3]))
    if node.has(4):
        samples = R.multiply(samples, node.reshape(widened(node, node[4]), points))
    k_size = channels // groups * math.prod(kernel)
    columns = node.reshape(node.astype(samples, node.dtype()), (batch, groups, k_size, -1))
    weights = node.reshape(node[1], (1, groups, outputs // groups, k_size))
    product = R.matmul(node.permute(columns, (0, 1, 3, 2)), node.permute(weights, (0, 1, 3, 2)))
    result = node.reshape(node.permute(product, (0, 1, 3, 2)), node.out_shape())
    return R.add(result, node.along(node[3], 1, len(sizes) + 2)) if node.has(3) else result


def _interpolated(
    node: Node, planes: Expr, sizes: Sequence[int], at: Sequence[Expr], shape: Sequence[int]
) -> Expr:
    """Linear samples of the flattened image on the last axis, which is zero outside."""
    number = functools.partial(node.number, dtype=dtype_of(planes))
    neighbours = []
    for axis, (position, size) in enumerate(zip(map(node.emit, at), sizes, strict=True)):
        low = node.emit(R.floor(position))
        share = node.emit(R.subtract(position, low))
        pair = []
        for pixel, weight in ((low, R.subtract(number(1), share)), (R.add(low, number(1)), share)):
            is_inside = node.emit(
                R.logical_and(R.greater(pixel, number(-1)), R.less(pixel, number(size)))
            )
            index = node.astype(R.where(is_inside, pixel, number(0)), "int32")
            place = R.multiply(index, node.number(math.prod(sizes[axis + 1 :]), "int32"))
            pair.append((node.emit(place), node.emit(weight), is_inside))
        neighbours.append(pair)
    terms = []
    for corner in itertools.product(*neighbours):
        place, weight, is_inside = map(
            functools.reduce, (R.add, R.multiply, R.logical_and), zip(*corner, strict=True)
        )
        value = R.gather_elements(planes, R.broadcast_to(place, list(shape)), 3)
        terms.append(R.where(is_inside, R.multiply(value, weight), number(0)))
    return functools.reduce(R.add, terms)
