"""Fourier transforms, as matmuls."""

import numpy as np
from tvm.relax import op as R

from harness.frontend.importer.node import Node, converts
from harness.support.relax.exprs import Expr, constant, shape_of

_LARGEST_MATRIX = 1 << 24


def _transformed(
    node: Node, x: Expr, length: int, bins: int, sign: int, weights: np.ndarray
) -> Expr:
    """[..., samples, 1 or 2] to [..., bins, 2]. Samples beyond `length` count for nothing."""
    *leading, samples, parts = shape_of(x)
    if samples * bins > _LARGEST_MATRIX:
        node.refuse(f"its matrix of {samples} by {bins} is too large.")
    turns = np.outer(np.arange(samples), np.arange(bins)) % length
    waves = (
        np.exp(sign * 2j * np.pi * turns / length)
        * (weights * (np.arange(samples) < length))[:, None]
    )
    by_part = np.stack([waves, 1j * waves][:parts], axis=1)
    matrix = np.stack([by_part.real, by_part.imag], axis=-1).reshape(samples * parts, 2 * bins)
    flat = node.reshape(x, (int(np.prod(leading)), samples * parts))
    return node.reshape(R.matmul(flat, node.number(matrix)), (*leading, bins, 2))


@converts("DFT")
def fourier_transform(node: Node) -> Expr:
    rank = len(node.shape())
    axis = np.ravel(node.attr_or_input("axis", 2, -2 if node.opset >= 20 else 1)).item() % rank
    samples, bins, is_inverse = node.shape()[axis], node.out_shape()[axis], node.attr("inverse", 0)
    mirrors = is_inverse and node.attr("onesided", 0)
    length = bins if mirrors else np.ravel(node.attr_or_input("dft_length", 1, samples)).item()
    index = np.arange(samples)
    # The half of a real signal's spectrum that is left out mirrors the half that is given.
    weights = (
        np.where(index * 2 % length == 0, 1, 2) * (index * 2 <= length)
        if mirrors
        else index * 0 + 1
    )
    order = [*(n for n in range(rank - 1) if n != axis), axis, rank - 1]
    x = node.permute(node[0], order)
    result = _transformed(
        node, x, length, bins, 1 if is_inverse else -1, weights / (length if is_inverse else 1)
    )
    return node.permute(
        node.slice(result, rank - 1, 0, node.out_shape()[-1]), np.argsort(order).tolist()
    )


@converts("STFT")
def short_time_fourier_transform(node: Node) -> Expr:
    _, frames, bins, _ = node.out_shape()
    length = (
        node.shape(2)[0] if node.has(2) else np.ravel(node.attr_or_input("frame_length", 3)).item()
    )
    starts = np.arange(frames) * np.ravel(node.attr_or_input("frame_step", 1)).item()
    framed = R.take(node[0], constant(np.add.outer(starts, np.arange(length))), 1)
    if node.has(2):
        framed = R.multiply(framed, node.reshape(node[2], (length, 1)))
    return _transformed(node, node.emit(framed), length, bins, -1, np.ones(length))
