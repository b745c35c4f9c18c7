"""A matmul's sizes, and the tile that divides it among blocks and warps."""

import math
from dataclasses import dataclass

from harness.ops.window import Window


@dataclass(frozen=True)
class Problem:
    """`slices` matmuls of [rows, K] by [K, columns]"""

    dtype: str
    slices: int
    rows: int
    columns: int
    k_size: int
    taps: int
    window: Window | None = None

    @property
    def key(self) -> str:
        sizes = f"{self.dtype}:{self.slices}x{self.rows}x{self.columns}x{self.k_size}/{self.taps}"
        if self.window is None:
            return sizes
        fields = (
            self.window.output_size,
            self.window.kernel,
            self.window.strides,
            self.window.dilations,
        )
        return f"{sizes}@" + ",".join(f"{down}x{across}" for down, across in fields)

    @property
    def flops(self) -> int:
        return 2 * self.slices * self.rows * self.columns * self.k_size


@dataclass(frozen=True)
class Tile:
    """The fields of kernels/tile.cuh's `Tile`, in its order."""

    rows: int
    columns: int
    k_size: int
    warps_m: int
    warps_n: int
    warps_k: int
    stages: int
    across: int = 0
    repeats: int = 1

    @property
    def numbers(self) -> list[int]:
        return list(vars(self).values())

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n * self.warps_k

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def blocks(self, problem: Problem) -> int:
        across = math.ceil(problem.columns / self.columns)
        return problem.slices * math.ceil(self.patches(problem) / self.repeats) * across

    def patches(self, problem: Problem) -> int:
        if problem.window is None:
            return math.ceil(problem.rows / self.rows)
        height, width = problem.window.output_size
        down, across = (
            math.ceil(height / (self.rows // self.across)),
            math.ceil(width / self.across),
        )
        return problem.rows // (height * width) * down * across
