"""The hidden input from which a model's random operators draw."""

import secrets

import numpy as np

from harness.ops.dtypes import TensorSpec

# The first counter is for the nodes with a seed, and the second for those without.
RANDOM_STATE = TensorSpec("harness.random_state", "uint64", (2,))
_STRIDE = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio, which spreads the calls evenly.


def random_state(call: int, is_repeatable: bool = False) -> dict[str, np.ndarray]:
    """The feed for a session's n-th call."""
    seeded = call * _STRIDE % 2**64
    unseeded = seeded if is_repeatable else secrets.randbits(64)
    return {RANDOM_STATE.name: np.array([seeded, unseeded], np.uint64)}
