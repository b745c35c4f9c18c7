"""The end of a model that the library leaves to the host."""

import json
import threading
from collections.abc import Sequence

import numpy as np
from threadpoolctl import ThreadpoolController

from harness.artifact.store import Artifact
from harness.host import Program
from harness.support.arrays import read_arrays

# BLAS has one limit for the whole process, so calls that lower it take turns.
_limit_lock = threading.Lock()


class HostTail:
    """`threads` limits the threads of numpy's matmuls."""

    def __init__(self, artifact: Artifact, threads: int | None) -> None:
        spec = artifact.manifest.tail
        assert spec is not None
        stored = json.loads(artifact.read(spec.program))
        with artifact.open_file(spec.constants) as file:
            constants = read_arrays(file)
        self._program = Program(stored["graph"], stored["opset"], constants)
        self.inputs = list(range(len(spec.inputs)))
        self._threads, self._blas = threads, ThreadpoolController().select(user_api="blas")
        self._is_limited = any(threads and threads < x["num_threads"] for x in self._blas.info())

    def __call__(self, handed: Sequence[np.ndarray]) -> list[np.ndarray]:
        if not self._is_limited:
            return self._program(handed)
        with _limit_lock, self._blas.limit(limits=self._threads):
            return self._program(handed)
