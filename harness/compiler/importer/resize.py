"""Resize and Upsample.

Interpolation is separable, and with static shapes each axis's source positions and weights are
constants. So every mode is a weighted sum of gathers, worked out here in numpy. Relax's own
operator, which TensorRT has a layer for, is used only where it computes exactly the same.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
from tvm.relax import op as R

from harness.compiler.dataflow import Expr, constant, dtype_of
from harness.compiler.importer.node import Node, converts
from harness.graph.analysis.shapes import resize_scales


@dataclass(frozen=True)
class Axis:
    size: int
    result: int
    scale: float
    roi: tuple[float, float]

    @property
    def is_exact(self) -> bool:
        return math.isclose(self.size * self.scale, self.result, rel_tol=1e-6)

    @property
    def is_unchanged(self) -> bool:
        return self.size == self.result and self.is_exact and self.roi == (0, 1)


@converts("Resize", "Upsample")
def resize(node: Node) -> Expr:
    axes = _axes(node)
    mode = node.attr("mode", "nearest").replace("bilinear", "linear")
    default = "half_pixel" if node.opset >= 11 else "asymmetric"
    transform = node.attr("coordinate_transformation_mode", default)
    if (native := _native(node, axes, mode, transform)) is not None:
        return native
    is_float = node.dtype().startswith("float")
    if mode != "nearest" and not is_float:
        node.refuse("runtimes round interpolated integers differently. Cast to float before it.")
    result = node[0]
    for index, axis in enumerate(axes):
        if not axis.is_unchanged:
            result = _resample(node, result, index, axis, mode, _positions(axis, transform))
    if transform == "tf_crop_and_resize":
        positions = [(_positions(axis, transform), axis.size - 1) for axis in axes]
        within = [(at >= 0) & (at <= last) for at, last in positions]
        inside = constant(functools.reduce(np.logical_and.outer, within))
        result = R.where(inside, result, node.number(node.attr("extrapolation_value", 0)))
    return result


def _axes(node: Node) -> list[Axis]:
    shape, results = node.shape(), node.out_shape()
    listed = [axis % len(shape) for axis in node.attr("axes", range(len(shape)))]
    scales = resize_scales(node.source, node.opset)
    if scales is None:
        scales = np.divide(results, shape, dtype=np.float32)
        policy = node.attr("keep_aspect_ratio_policy", "stretch")
        if policy != "stretch":
            wanted = np.divide(node.setting("sizes", 3), np.take(shape, listed))
            scales[listed] = wanted.min() if policy == "not_larger" else wanted.max()
    rois = dict.fromkeys(range(len(shape)), (0.0, 1.0))
    if node.attr("coordinate_transformation_mode") == "tf_crop_and_resize":
        starts, ends = np.reshape(node.setting("roi", 1), (2, -1)).tolist()
        rois.update(zip(listed, zip(starts, ends, strict=True), strict=True))
    return [Axis(shape[n], results[n], float(scales[n]), rois[n]) for n in range(len(shape))]


def _native(node: Node, axes: list[Axis], mode: str, transform: str) -> Expr | None:
    if len(axes) != 4 or not all(axis.is_unchanged for axis in axes[:2]):
        return None
    size = node.out_shape()[2:]
    if mode == "nearest" and all(_only_repeats(node, axis, transform) for axis in axes[2:]):
        return R.image.resize2d(
            node[0], size, None, "NCHW", "nearest_neighbor", "asymmetric", "floor"
        )
    transform = transform.removeprefix("pytorch_")
    if (
        mode == "linear"
        and transform in ("half_pixel", "align_corners", "asymmetric")
        and all(axis.is_exact and axis.result > 1 for axis in axes[2:])
        and not node.attr("antialias", 0)
        and node.dtype() in ("float16", "float32")
    ):
        return R.image.resize2d(node[0], size, None, "NCHW", "linear", transform)
    return None


def _only_repeats(node: Node, axis: Axis, transform: str) -> bool:
    repeated = np.repeat(np.arange(axis.size), axis.result // axis.size)
    nearest = _nearest(node, axis, _positions(axis, transform))
    return transform != "tf_crop_and_resize" and np.array_equal(nearest, repeated)


def _positions(axis: Axis, transform: str) -> np.ndarray:
    """Where each output lies in the input. In float32, since nearest's ties depend on it."""
    steps, scale, last = (
        np.arange(axis.result, dtype=np.float32),
        np.float32(axis.scale),
        axis.size - 1,
    )
    intervals = max(axis.result - 1, 1)
    match transform:
        case "asymmetric":
            return steps / scale
        case "align_corners":
            return steps * last / intervals
        case "tf_half_pixel_for_nn":
            return (steps + 0.5) / scale
        case "tf_crop_and_resize":
            start, end = axis.roi
            if axis.result == 1:
                return steps + (start + end) * last / 2
            return start * last + steps * (end - start) * last / intervals
        case "pytorch_half_pixel" if axis.result == 1:
            return steps
        case "half_pixel_symmetric":
            offset = axis.size / 2 * (1 - axis.result / (axis.size * axis.scale))
            return offset + (steps + 0.5) / scale - 0.5
    return (steps + 0.5) / scale - 0.5


def _nearest(node: Node, axis: Axis, positions: np.ndarray) -> np.ndarray:
    legacy = "floor" if axis.scale >= 1 else "ceil"
    rounding = node.attr("nearest_mode", "round_prefer_floor") if node.opset >= 11 else legacy
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    rounded = (np.ceil if rounding in ("ceil", "round_prefer_floor") else np.floor)(
        positions + shift
    )
    return np.clip(rounded, 0, axis.size - 1).astype(np.int64)


def _resample(
    node: Node, x: Expr, index: int, axis: Axis, mode: str, positions: np.ndarray
) -> Expr:
    if mode == "nearest":
        return node.emit(R.take(x, constant(_nearest(node, axis, positions)), index))
    stretch = min(axis.scale, 1) if node.attr("antialias", 0) else 1
    radius = math.ceil((1 if mode == "linear" else 2) / stretch)
    taps = np.floor(positions).astype(np.int64) + np.arange(1 - radius, radius + 1)[:, None]
    distance = np.abs(taps - positions) * stretch
    if mode == "linear":
        weights = np.maximum(1 - distance, 0)
    else:
        a = node.attr("cubic_coeff_a", -0.75)
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
        weights = np.where(distance <= 1, near, np.where(distance < 2, far, 0))
    if node.attr("exclude_outside", 0):
        weights = weights * ((taps >= 0) & (taps < axis.size))
    weights = weights / np.where(weights.any(axis=0), weights.sum(axis=0), 1)
    terms = [
        R.multiply(
            R.take(x, constant(np.clip(tap, 0, axis.size - 1)), index),
            node.along(node.number(weight, dtype_of(x)), index, len(node.shape())),
        )
        for tap, weight in zip(taps, weights, strict=True)
        if weight.any()
    ]
    return node.emit(functools.reduce(R.add, terms))
