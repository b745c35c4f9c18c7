"""Giving a CUDA graph the library's own dependencies, where a stream alone would give a chain."""

from collections.abc import Sequence

from harness.runtime.cudart import Cudart


class GraphDependencies:
    """The library calls this before each step, and once after the last. Outside a capture it does
    nothing, and the steps run in order."""

    def __init__(self, cuda: Cudart, stream: int) -> None:
        self._cuda, self._stream = cuda, stream
        self._ends: dict[int, list[int]] = {}

    def __call__(self, numbers: Sequence[int]) -> None:
        step, *follows = numbers
        frontier = self._cuda.capture_frontier(self._stream)
        if frontier is not None:
            self._ends[step - 1] = frontier
            nodes = {node for earlier in follows or [-1] for node in self._ends[earlier]}
            self._cuda.set_capture_frontier(self._stream, sorted(nodes))
