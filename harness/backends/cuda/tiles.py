"""The tiles that a matmul can use, ranked by a model of the GPU.

The model's cycles only order candidates. They are never reported as a time.
"""

import math

from harness.backends.cuda import direct_tiles
from harness.backends.cuda.gpus import Gpu
from harness.backends.cuda.problem import Problem, Tile

_STATIC_SHARED_BYTES = 48 << 10
_L2_LATENCY, _L2_BYTES_A_CYCLE, _SHARED_BYTES_A_CYCLE = 400, 24, 128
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


def is_usable(problem: Problem, tile: Tile, gpu: Gpu) -> bool:
    if problem.window:
        return direct_tiles.fits(problem, tile, gpu)
    return tile in _TILES[problem.dtype]


def ranked_tiles(problem: Problem, gpu: Gpu) -> list[Tile]:
    if problem.window:
        return direct_tiles.ranked_direct_tiles(problem, gpu)
    return sorted(_TILES[problem.dtype], key=lambda tile: _cycles(problem, tile, gpu))


def _shared_bytes(tile: Tile, itemsize: int, steps: int) -> int:
    a, b = tile.rows * (tile.k_size * itemsize + 16), tile.k_size * (tile.columns * itemsize + 16)
    sums = 4 * tile.warps_k * tile.rows * (tile.columns + 8)
    return max(min(steps, tile.stages) * (a + b), sums)


def _cycles(problem: Problem, tile: Tile, gpu: Gpu) -> float:
    """What a multiprocessor's pipes must do, plus the latency that its blocks do not hide."""
    itemsize, products_a_cycle = (2, 512) if problem.dtype == "float16" else (4, 64)
    steps, area = math.ceil(problem.k_size / tile.k_size), tile.rows * tile.columns
    shared = _shared_bytes(tile, itemsize, steps)
    assert shared <= _STATIC_SHARED_BYTES
    resident = min((gpu.shared_kib << 10) // (shared + 1024), 1024 // tile.threads)
    blocks = math.ceil(tile.blocks(problem) / gpu.processors)
    fetched = (tile.rows + tile.columns) * tile.k_size * itemsize
    reread = (tile.rows * tile.warps_n + tile.columns * tile.warps_m) * tile.k_size * itemsize
    arithmetic = area * tile.k_size / products_a_cycle
    busy = steps * max(arithmetic, fetched / _L2_BYTES_A_CYCLE, reread / _SHARED_BYTES_A_CYCLE)
    waiting = 2 * _L2_LATENCY + steps * (40 + _L2_LATENCY / (tile.stages - 1))
    return blocks * (busy + area / 8) + math.ceil(blocks / resident) * waiting
