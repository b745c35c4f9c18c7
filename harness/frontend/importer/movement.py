"""Operators that rearrange a tensor, or make one, by static rules."""

import itertools

import numpy as np
from tvm.relax import op as R

from harness.frontend.importer.node import Node, converts
from harness.host.movement import pad_widths
from harness.ops.dtypes import FLOATS
from harness.support.relax.exprs import Expr, constant


@converts("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(node: Node) -> Expr:
    return node.reshape(node[0], node.out_shape())


@converts("Transpose")
def transpose(node: Node) -> Expr:
    return node.permute(node[0], node.attr("perm", range(len(node.shape()))[::-1]))


@converts("Expand")
def expand(node: Node) -> Expr:
    return R.broadcast_to(node[0], node.out_shape())


@converts("Tile")
def tile(node: Node) -> Expr:
    return R.tile(node[0], node.attr_or_input("repeats", 1))


@converts("Concat")
def concat(node: Node) -> Expr:
    parts = [part for index, part in enumerate(node.inputs) if 0 not in node.shape(index)]
    return parts[0] if len(parts) == 1 else R.concat(parts, node.axis())


@converts("Split")
def split(node: Node) -> list[Expr]:
    axis = node.axis(0)
    sizes = [node.out_shape(index)[axis] for index in range(len(node.source.outputs))]
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [node.slice(node[0], axis, start, stop) for start, stop in edges]


@converts("Slice")
def slice_(node: Node) -> Expr:
    starts, ends = node.attr_or_input("starts", 1), node.attr_or_input("ends", 2)
    axes, steps = (
        node.attr_or_input("axes", 3, range(len(starts))),
        node.attr_or_input("steps", 4, [1] * len(starts)),
    )
    result, shape = node[0], node.shape()
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis %= len(shape)
        # Unlike Python, ONNX clamps a start before the first element even when stepping back.
        picked = range(*slice(max(start, -shape[axis]), end, step).indices(shape[axis]))
        low, high = sorted((picked[0], picked[-1]))
        if abs(step) == 1 or len(picked) == 1:
            result = node.slice(result, axis, low, high + 1)
        else:
            result = R.strided_slice(result, [axis], [low], [high + 1], [abs(step)], True)
        if step < 0:
            result = node.flip(result, axis)
    return result


@converts("Pad")
def pad(node: Node) -> Expr:
    shape, mode, result = list(node.shape()), node.attr("mode", "constant"), node[0]
    widths = pad_widths(shape, node.attr_or_input("pads", 1), node.attr_or_input("axes", 3))
    for axis, (before, after) in enumerate(np.maximum(-widths, 0).tolist()):
        result = node.slice(result, axis, before, shape[axis] - after)
        shape[axis] -= before + after
    widths = np.maximum(widths, 0)
    if mode != "constant":
        for axis in np.flatnonzero(widths.any(axis=1)).tolist():
            sources = np.pad(np.arange(shape[axis]), widths[axis], mode)
            result = R.take(result, constant(sources), axis)
        return result
    fill = node.array(2) if node.has(2) else np.array(node.attr("value", 0))
    if 0 in shape:
        return R.broadcast_to(
            node.reshape(node[2], ()) if node.has(2) else node.number(fill), node.out_shape()
        )
    if fill is not None and not fill.any():
        return node.pad(result, widths.tolist())
    if fill is not None and node.dtype() in FLOATS:
        return R.nn.pad(result, widths.ravel().tolist(), pad_value=float(fill.item()))
    inside = constant(np.pad(np.ones(shape, bool), widths))
    value = node.reshape(node[2], ()) if node.has(2) else node.number(fill)
    return R.where(inside, node.pad(result, widths.tolist()), value)


@converts("DepthToSpace")
def depth_to_space(node: Node) -> Expr:
    (batch, channels, height, width), size = node.shape(), node.attr("blocksize")
    depth = channels // size**2
    if node.attr("mode", "DCR") == "DCR":
        blocks, axes = (size, size, depth), (0, 3, 4, 1, 5, 2)
    else:
        blocks, axes = (depth, size, size), (0, 1, 4, 2, 5, 3)
    spread = node.reshape(node[0], (batch, *blocks, height, width))
    return node.reshape(node.permute(spread, axes), node.out_shape())


@converts("SpaceToDepth")
def space_to_depth(node: Node) -> Expr:
    (batch, channels, height, width), size = node.shape(), node.attr("blocksize")
    spread = node.reshape(node[0], (batch, channels, height // size, size, width // size, size))
    axes = (0, 3, 5, 1, 2, 4) if node.attr("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return node.reshape(node.permute(spread, axes), node.out_shape())


@converts("Trilu")
def trilu(node: Node) -> Expr:
    rows, columns = node.shape()[-2:]
    offsets = constant(np.arange(columns) - np.arange(rows)[:, None])
    diagonal = node.reshape(node[1], ()) if node.has(1) else node.number(0, "int64")
    keep = (R.greater_equal if node.attr("upper", 1) else R.less_equal)(offsets, diagonal)
    return R.where(keep, node[0], node.number(0))


@converts("EyeLike")
def eye_like(node: Node) -> Expr:
    rows, columns = node.shape()
    return constant(np.eye(rows, columns, node.attr("k", 0), node.out_dtype()))


@converts("ConstantOfShape")
def constant_of_shape(node: Node) -> Expr:
    value = node.attr("value")
    fill = node.number(0 if value is None else value.numpy().item(), node.out_dtype())
    return R.broadcast_to(fill, node.out_shape())


@converts("Range")
def range_(node: Node) -> Expr:
    steps = R.arange(0, node.out_shape()[0], 1, node.dtype())
    return R.add(R.multiply(steps, node[2]), node[0])
