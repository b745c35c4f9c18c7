"""Setting a CUDA graph's edges from the library's dependencies. A stream alone gives a chain."""

from collections.abc import Sequence

from harness.runtime.cudart import Cudart


class GraphDependencies:
    """The library calls this before each launch, and once after the last, with the launch's number
    and its predecessors. Outside a capture it does nothing."""

    def __init__(self, cuda: Cudart, stream: int) -> None:
        self._cuda, self._stream = cuda, stream
        self._ends: dict[int, list[int]] = {}

    def __call__(self, numbers: Sequence[int]) -> None:
        launch, *predecessors = numbers
        frontier = self._cuda.capture_frontier(self._stream)
        if frontier is not None:
            self._ends[launch - 1] = frontier
            nodes = {node for earlier in predecessors or [-1] for node in self._ends[earlier]}
            self._cuda.set_capture_frontier(self._stream, sorted(nodes))
