"""Windows that no convolution takes, as gathers: folded back into an image, or deformed."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from tvm.relax import op as R

from harness.compiler.dataflow import Expr, constant, dtype_of
from harness.compiler.importer.node import Node, converts
from harness.compiler.importer.norms import widened


def _tap_positions(node: Node, kernel: Sequence[int], sizes: Sequence[int]) -> np.ndarray:
    """[axes, taps, windows]: where each tap of each window lies in an image of `sizes`."""
    rank = len(kernel)
    strides, dilations = (np.array(node.attr(n, [1] * rank)) for n in ("strides", "dilations"))
    before, after = np.reshape(node.attr("pads", [0] * 2 * rank), (2, rank))
    steps = (before + sizes + after - (np.array(kernel) - 1) * dilations - 1) // strides + 1
    taps, windows = (np.indices(shape).reshape(rank, -1).T for shape in (kernel, steps))
    return (taps * dilations).T[:, :, None] + (windows * strides - before).T[:, None]


@converts("Col2Im")
def columns_to_image(node: Node) -> Expr:
    """A pixel is under each tap of at most one window. Where there is none, it reads a zero."""
    batch, channels, *sizes = node.out_shape()
    at = _tap_positions(node, node.setting("block_shape", 2), sizes)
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
    undeformed = _tap_positions(node, kernel, sizes).reshape(len(sizes), -1)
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
    depth = channels // groups * math.prod(kernel)
    columns = node.reshape(node.astype(samples, node.dtype()), (batch, groups, depth, -1))
    weights = node.reshape(node[1], (1, groups, outputs // groups, depth))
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
