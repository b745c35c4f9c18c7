"""The tiles that a matrix product can use, ranked by a model of the GPU.

The model's cycles only order candidates. They are never reported as a time.
"""

import math
from dataclasses import astuple, dataclass

_STATIC_SHARED_BYTES = 48 << 10
# A common GPU of each architecture: its multiprocessors, and the shared memory of each in KiB.
_GPUS = {75: (40, 64), 80: (108, 164), 86: (82, 100), 87: (16, 164), 89: (76, 100), 90: (132, 228)}
_LATER_GPU = (84, 100)
_L2_LATENCY, _L2_BYTES_A_CYCLE, _SHARED_BYTES_A_CYCLE = 400, 24, 128


@dataclass(frozen=True)
class Problem:
    """`slices` products of [rows, depth] by [depth, columns]; `taps` is a convolution's kernel."""

    dtype: str
    slices: int
    rows: int
    columns: int
    depth: int
    taps: int

    @property
    def key(self) -> str:
        return f"{self.dtype}:{self.slices}x{self.rows}x{self.columns}x{self.depth}/{self.taps}"

    @property
    def flops(self) -> int:
        return 2 * self.slices * self.rows * self.columns * self.depth


@dataclass(frozen=True)
class Tile:
    """The fields of kernels/tile.cuh's `Tile`, in its order."""

    rows: int
    columns: int
    depth: int
    warps_m: int
    warps_n: int
    warps_k: int
    stages: int

    @property
    def numbers(self) -> list[int]:
        return list(astuple(self))

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n * self.warps_k

    def blocks(self, problem: Problem) -> int:
        down, across = (
            math.ceil(problem.rows / self.rows),
            math.ceil(problem.columns / self.columns),
        )
        return problem.slices * down * across

    def shared_bytes(self, itemsize: int, steps: int) -> int:
        a, b = self.rows * (self.depth * itemsize + 16), self.depth * (self.columns * itemsize + 16)
        sums = 4 * self.warps_k * self.rows * (self.columns + 8)
        return max(min(steps, self.stages) * (a + b), sums)


_TILES = {
    "float16": [
        Tile(128, 64, 32, 2, 2, 1, 3),
        Tile(128, 64, 32, 4, 2, 1, 3),
        Tile(64, 128, 32, 2, 2, 1, 3),
        Tile(128, 32, 32, 4, 1, 1, 3),
        Tile(128, 16, 32, 4, 1, 1, 4),
        Tile(128, 16, 16, 4, 1, 1, 4),
        Tile(64, 64, 32, 2, 2, 1, 4),
        Tile(64, 64, 64, 2, 2, 2, 2),
        Tile(64, 32, 32, 4, 1, 1, 4),
        Tile(64, 32, 64, 2, 1, 2, 3),
        Tile(64, 16, 32, 4, 1, 1, 4),
        Tile(32, 64, 64, 1, 2, 2, 3),
        Tile(32, 32, 64, 2, 1, 2, 4),
        Tile(32, 16, 64, 2, 1, 2, 5),
        Tile(16, 32, 64, 1, 2, 2, 5),
        Tile(16, 16, 128, 1, 1, 4, 4),
    ],
    "float32": [
        Tile(128, 64, 16, 8, 1, 1, 3),
        Tile(128, 32, 16, 4, 1, 1, 3),
        Tile(128, 16, 16, 4, 1, 1, 3),
        Tile(128, 4, 16, 4, 1, 1, 3),
        Tile(64, 64, 16, 4, 1, 1, 4),
        Tile(64, 32, 16, 4, 1, 1, 4),
        Tile(32, 32, 32, 4, 1, 1, 4),
        Tile(16, 32, 32, 4, 1, 1, 4),
    ],
}


def tiles_for(dtype: str) -> list[Tile]:
    return _TILES[dtype]


def ranked_tiles(problem: Problem, capability: int) -> list[Tile]:
    return sorted(_TILES[problem.dtype], key=lambda tile: _cycles(problem, tile, capability))


def _cycles(problem: Problem, tile: Tile, capability: int) -> float:
    """What a multiprocessor's pipes must do, plus the latency that its blocks do not hide."""
    processors, shared_kib = _GPUS.get(capability, _GPUS[90] if capability < 120 else _LATER_GPU)
    itemsize, products_a_cycle = (2, 512) if problem.dtype == "float16" else (4, 64)
    steps, area = math.ceil(problem.depth / tile.depth), tile.rows * tile.columns
    shared = tile.shared_bytes(itemsize, steps)
    assert shared <= _STATIC_SHARED_BYTES
    resident = min((shared_kib << 10) // (shared + 1024), 1024 // tile.threads)
    blocks = math.ceil(tile.blocks(problem) / processors)
    fetched = (tile.rows + tile.columns) * tile.depth * itemsize
    reread = (tile.rows * tile.warps_n + tile.columns * tile.warps_m) * tile.depth * itemsize
    arithmetic = area * tile.depth / products_a_cycle
    busy = steps * max(arithmetic, fetched / _L2_BYTES_A_CYCLE, reread / _SHARED_BYTES_A_CYCLE)
    waiting = 2 * _L2_LATENCY + steps * (40 + _L2_LATENCY / (tile.stages - 1))
    return blocks * (busy + area / 8) + math.ceil(blocks / resident) * waiting
