"""Seeded inputs, and spot checks of results: together far smaller than the tensors themselves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.ops.dtypes import TensorSpec
from harness.support.options import Feeds


def seeded(shape: Any, dtype: str, seed: int) -> np.ndarray:
    return (np.random.default_rng(seed).random(shape, np.float32) * 2 - 1).astype(dtype)


def seeded_feeds(inputs: Sequence[TensorSpec]) -> Feeds:
    """A model's inputs, the same where the pack is made and where it runs."""
    return {s.name: np.abs(seeded(s.shape, s.dtype, n)) for n, s in enumerate(inputs)}


def probe(
    tensor: int, name: str, places: np.ndarray, values: np.ndarray, allowed: np.ndarray
) -> dict[str, Any]:
    arrays = {"places": places, "values": values, "allowed": allowed}
    return {"tensor": tensor, "name": name} | {key: array.tolist() for key, array in arrays.items()}


def outcome(probes: list[dict[str, Any]], results: Any) -> dict[str, Any]:
    """Whether all hold, and for each tensor that differs, where and by how much."""
    mismatches = [m for check in probes if (m := _mismatch(check, results[check["tensor"]]))]
    return {"passed": not mismatches, "mismatches": mismatches}


def _mismatch(check: dict[str, Any], result: np.ndarray) -> dict[str, Any] | None:
    found = np.ravel(result)[check["places"]].astype(float)
    wanted, allowed = np.array(check["values"], float), np.nan_to_num(check["allowed"])
    is_wrong = ~np.isclose(found, wanted, 0, allowed, equal_nan=True)
    if not is_wrong.any():
        return None
    with np.errstate(invalid="ignore"):
        errors = np.where(is_wrong, np.abs(found - wanted), 0)
    worst = int(np.argmax(errors))  # A NaN comes first.
    return {
        "output": check["name"],
        "wrong": int(is_wrong.sum()),
        "checked": found.size,
        "at": [int(n) for n in np.unravel_index(check["places"][worst], result.shape)],
        # As text, since JSON has no NaN.
        "found": f"{found[worst]:.9g}",
        "expected": f"{wanted[worst]:.9g}",
        "error": f"{errors[worst]:.3g}",
        "allowed": f"{allowed[worst]:.3g}",
    }
