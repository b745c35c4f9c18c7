"""What the choice of a tile assumes of a GPU."""

from typing import NamedTuple


class Gpu(NamedTuple):
    """Shared memory is in KiB: a multiprocessor's, and the most that one block may ask for."""

    processors: int
    shared_kib: int
    block_kib: int = 99  # What every later GPU allows too, since PTX may end up on any of them.


# A common GPU of each architecture.
_GPUS = {
    75: Gpu(40, 64, 64),
    80: Gpu(108, 164),
    86: Gpu(82, 100),
    87: Gpu(16, 164),
    89: Gpu(76, 100),
    90: Gpu(132, 228),
    120: Gpu(84, 100),
}


def typical_gpu(capability: int) -> Gpu:
    return _GPUS.get(capability, _GPUS[90 if capability < 120 else 120])


def overlaps_kernels(capability: int) -> bool:
    """Whether a kernel can start while the one before it runs (programmatic dependent launch)."""
    return capability >= 90
