"""What two-stage and NMS-ended detectors do with their boxes."""

import math
from typing import Any

import numpy as np

from harness.host.program import Call, computes


@computes("NonMaxSuppression")
def non_max_suppression(
    call: Call, boxes: Any, scores: Any, most: Any = None, overlap: Any = None, least: Any = None
) -> Any:
    first, second = boxes[..., :2], boxes[..., 2:]
    if call.attr("center_point_box"):
        first, second = first - second / 2, first + second / 2
    low, high, kept = np.minimum(first, second), np.maximum(first, second), []
    limit, threshold = (0 if x is None else x.ravel()[0] for x in (most, overlap))
    for image, label in np.ndindex(scores.shape[:2]):
        order = np.argsort(-scores[image, label], stable=True)
        if least is not None:
            order = order[scores[image, label, order] > least.ravel()[0]]
        chosen = _suppress(low[image, order], high[image, order], int(limit), threshold)
        kept += [(image, label, box) for box in order[chosen]]
    return np.array(kept, np.int64).reshape(-1, 3)


def _suppress(low: Any, high: Any, limit: int, threshold: Any) -> list[int]:
    """The boxes come best first."""
    areas, left, chosen = (high - low).prod(1), np.arange(len(low)), list[int]()
    while left.size and len(chosen) < limit:
        best, left = left[0], left[1:]
        chosen.append(best)
        sides = np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])
        shared = np.maximum(sides, 0).prod(1)
        left = left[~(shared / (areas[best] + areas[left] - shared) > threshold)]
    return chosen


def _samples(start: Any, length: Any, bins: int, ratio: int, size: int) -> tuple[Any, Any]:
    """The two pixels around each sample of each bin, and their weights: [2, bins, samples]."""
    step = length / np.float32(bins)
    count = ratio or max(math.ceil(step), 0)
    offsets = (np.arange(count, dtype=np.float32) + 0.5) * step / max(count, 1)
    at = start + np.arange(bins, dtype=np.float32)[:, None] * step + offsets
    is_inside, at = (at >= -1) & (at <= size), np.clip(at, 0, size - 1)
    below = at.astype(int)
    part = at - below.astype(np.float32)
    return np.array([below, np.minimum(below + 1, size - 1)]), np.array(
        [1 - part, part]
    ) * is_inside


@computes("RoiAlign")
def roi_align(call: Call, x: Any, rois: Any, images: Any) -> Any:
    default = "half_pixel" if call.opset >= 16 else "output_half_pixel"
    is_aligned = call.attr("coordinate_transformation_mode", default) == "half_pixel"
    bins = call.attr("output_height", 1), call.attr("output_width", 1)
    corners = rois.astype(np.float32) * np.float32(call.attr("spatial_scale", 1)) - 0.5 * is_aligned
    result = np.zeros((len(rois), x.shape[1], *bins), x.dtype)
    for index, (left, top, right, bottom) in enumerate(corners):
        sides = [
            end - at if is_aligned else max(end - at, 1)
            for at, end in ((top, bottom), (left, right))
        ]
        (rows, down), (columns, across) = (
            _samples(start, side, count, call.attr("sampling_ratio", 0), size)
            for start, side, count, size in zip((top, left), sides, bins, x.shape[2:], strict=True)
        )
        if rows.size and columns.size:
            terms = x[images[index]][:, rows][..., columns] * np.multiply.outer(down, across)
            over = (1, 3, 4, 6)
            is_max, count = call.attr("mode") == "max", rows.shape[2] * columns.shape[2]
            result[index] = terms.max(over) if is_max else terms.sum(over) / count
    return result
