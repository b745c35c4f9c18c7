"""Seeded inputs, and spot checks of results: together far smaller than the tensors themselves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.artifact import TensorSpec
from harness.options import Feeds


def seeded(shape: Any, dtype: str, seed: int) -> np.ndarray:
    return (np.random.default_rng(seed).random(shape, np.float32) * 2 - 1).astype(dtype)


def seeded_feeds(inputs: Sequence[TensorSpec]) -> Feeds:
    """A model's inputs, the same where the pack is made and where it runs."""
    return {s.name: np.abs(seeded(s.shape, s.dtype, n)) for n, s in enumerate(inputs)}


def probe(
    tensor: int, places: np.ndarray, values: np.ndarray, allowed: np.ndarray
) -> dict[str, Any]:
    arrays = {"places": places, "values": values, "allowed": allowed}
    return {"tensor": tensor} | {name: array.tolist() for name, array in arrays.items()}


def holds(probes: list[dict[str, Any]], results: Any) -> bool:
    def matches(check: dict[str, Any]) -> bool:
        found = np.ravel(results[check["tensor"]])[check["places"]].astype(float)
        close = np.isclose(
            found, check["values"], 0, np.nan_to_num(check["allowed"]), equal_nan=True
        )
        return bool(close.all())

    return all(map(matches, probes))
