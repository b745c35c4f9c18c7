"""Operators that read at indices which another tensor gives."""

import numpy as np
from tvm.relax import op as R

from harness.compiler.dataflow import Expr, constant
from harness.compiler.importer.node import Node, converts


def _indices(node: Node, sizes: int | tuple[int, ...]) -> Expr:
    """Constant indices are checked here. Others wrap around, so that no read leaves the tensor."""
    known, limit = node.array(1), np.array(sizes)
    if known is None:
        return node[1]
    if np.any(known >= limit) or np.any(known < -limit):
        node.refuse(f"an index is outside its axis, of size {sizes}.")
    return constant(np.asarray(known % limit, known.dtype))


@converts("Gather")
def gather(node: Node) -> Expr:
    axis, known = node.axis(0), node.array(1)
    size = node.shape()[axis]
    indices = _indices(node, size)
    if known is not None and np.all(np.diff(known.ravel() % size) == 1):
        start = int(known.flat[0]) % size
        return node.reshape(node.slice(node[0], axis, start, start + known.size), node.out_shape())
    return R.take(node[0], indices, axis, mode="wrap" if known is None else "fast")


@converts("GatherElements")
def gather_elements(node: Node) -> Expr:
    axis = node.axis(0)
    return R.gather_elements(node[0], _indices(node, node.shape()[axis]), axis)


@converts("GatherND")
def gather_nd(node: Node) -> Expr:
    batch_dims = node.attr("batch_dims", 0)
    sizes = node.shape()[batch_dims : batch_dims + node.shape(1)[-1]]
    return R.gather_nd(node[0], _indices(node, sizes), batch_dims)


@converts("OneHot")
def one_hot(node: Node) -> Expr:
    shape = node.out_shape()
    axis = node.axis(-1, rank=len(shape))
    indices = node.reshape(node.astype(node[0], "int64"), (*shape[:axis], 1, *shape[axis + 1 :]))
    classes = np.arange(shape[axis])
    from_start, from_end = (
        R.equal(indices, node.along(constant(labels), axis, len(shape)))
        for labels in (classes, classes - shape[axis])
    )
    off, on = (node.slice(node[2], 0, index, index + 1) for index in (0, 1))
    return R.where(R.logical_or(from_start, from_end), on, off)
