"""The hidden input from which a model's random operators draw."""

import numpy as np

from harness.ops.dtypes import TensorSpec

# The first counter is for the nodes with a seed, and the second for those without.
RANDOM_STATE = TensorSpec("harness.random_state", "uint64", (2,))
_STRIDE = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio, which spreads the calls evenly.


def random_state(call: int) -> dict[str, np.ndarray]:
    """A repeatable state for checks. Seeded nodes draw from it what they do in the n-th call."""
    return {RANDOM_STATE.name: np.full(2, call * _STRIDE % 2**64, np.uint64)}
