"""From a model's candidates to detections in the image's own pixels."""

import math
import operator
from collections.abc import Mapping

import numpy as np

from harness.tools.predict.heads import Candidates
from harness.tools.predict.images import Detection, Letterbox

MOST_DETECTIONS = 300


def detections(
    found: Candidates, letterbox: Letterbox, names: Mapping[str, str], conf: float, iou: float
) -> list[Detection]:
    """The best first. One whose mask is empty is left out."""
    passing = np.flatnonzero((found.scores > conf) & np.isfinite(found.boxes).all(1))
    order = passing[np.argsort(-found.scores[passing], kind="stable")]
    kept = order if found.is_final else _suppressed(found, order, iou)
    results = []
    for index, box in zip(kept, letterbox.to_image(found.boxes[kept].astype(float)), strict=True):
        number, mask, corner = int(found.classes[index]), None, (0, 0)
        if found.prototypes is not None and found.coefficients is not None:
            logits = np.tensordot(found.coefficients[index], found.prototypes, 1)
            mask, corner = _mask(logits, box, letterbox)
        if mask is None or mask.any():
            name, score = names.get(str(number), str(number)), float(found.scores[index])
            results.append(Detection(number, name, score, tuple(box.tolist()), mask, corner))
    return results


def _suppressed(found: Candidates, order: np.ndarray, limit: float) -> np.ndarray:
    """Each box removes the worse ones of its class that it overlaps by more than `limit`."""
    boxes, kept = found.boxes.astype(float), list[int]()
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
    while order.size and len(kept) < MOST_DETECTIONS:
        best, order = order[0], order[1:]
        kept.append(best)
        ends = np.minimum(boxes[order, 2:], boxes[best, 2:])
        shared = (ends - np.maximum(boxes[order, :2], boxes[best, :2])).clip(0).prod(axis=1)
        overlaps = shared > limit * (areas[order] + areas[best] - shared)
        order = order[~(overlaps & (found.classes[order] == found.classes[best]))]
    return np.array(kept, int)


def _mask(
    logits: np.ndarray, box: np.ndarray, letterbox: Letterbox
) -> tuple[np.ndarray, tuple[int, int]]:
    """The logits inside the margins, scaled bilinearly to the image, but only within the box."""
    left, top, right, bottom = np.ceil(box).astype(int).tolist()
    # A margin may end within a cell, so the logits are first scaled to where it does not.
    strides = map(operator.floordiv, letterbox.frame, logits.shape)
    cell = max(1, math.gcd(*strides, *letterbox.margins, *letterbox.inner))
    for axis, pixels in enumerate((np.arange(top, bottom), np.arange(left, right))):
        whole, margin, size = (
            n[axis] // cell for n in (letterbox.frame, letterbox.margins, letterbox.inner)
        )
        logits = _resampled(logits, axis, whole, margin + np.arange(size))
        logits = _resampled(logits, axis, letterbox.image[axis], pixels)
    return logits > 0, (top, left)


def _resampled(values: np.ndarray, axis: int, size: int, kept: np.ndarray) -> np.ndarray:
    """The `kept` positions of a linear scaling of one axis to `size`."""
    last = values.shape[axis] - 1
    at = ((kept + 0.5) * (last + 1) / size - 0.5).clip(0, last)
    low, weight = at.astype(int), np.expand_dims(at % 1, 1 - axis).astype(np.float32)
    near, far = values.take(low, axis), values.take(np.minimum(low + 1, last), axis)
    return near + (far - near) * weight
