"""Running on the CPU, with the threads of compiler/cpu/threads.cc."""

import ctypes
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from harness.artifact.store import Artifact
from harness.errors import MachineError
from harness.ops.dtypes import TensorSpec
from harness.runtime.feeds import array_at, require_on_host
from harness.runtime.results import Results
from harness.runtime.vm import CPU, Loaded, VirtualMachine, empty_tensor, require_runnable
from harness.support.machine import usable_threads


class CpuExecutor:
    def __init__(self, artifact: Artifact, threads: int | None, loaded: Loaded) -> None:
        require_runnable(artifact)
        manifest, self.threads = artifact.manifest, usable_threads(threads)
        assert manifest.cpu is not None
        self._specs, self._results = manifest.inputs, manifest.library_outputs
        self.machine = VirtualMachine(artifact, (CPU, 0), loaded)
        self._inputs = [empty_tensor(spec.shape, spec.dtype, (CPU, 0)) for spec in self._specs]
        self._views = list(map(_view, self._inputs, self._specs))
        self._owner = Results(self.machine)
        self._native = self.machine.native
        self._stop = weakref.finalize(self, _stop_threads, self.machine)
        self._stop.atexit = False  # Another thread may still be within a call.
        start = self._native.harness_start_threads
        start.restype, start.argtypes = ctypes.c_bool, [ctypes.c_int, ctypes.c_size_t]
        if not start(self.threads, manifest.cpu.scratch_bytes):
            raise MachineError(f"Cannot start {self.threads} threads. Ask for fewer.")

    def run(self, inputs: list[Any], wanted: list[int], on_device: bool) -> list[Any]:
        require_on_host(self._specs, inputs)
        self._owner.replace_lent()
        with self._awake():
            for view, array in zip(self._views, inputs, strict=True):
                np.copyto(view, array)
            outputs = self.machine(self._inputs)
        return [self._owner.owned(_view(outputs[n], self._results[n])) for n in wanted]

    def seconds_of(self, probe: TensorSpec) -> float:
        """How long the library's function of that name takes on zeros."""
        data, function = (
            empty_tensor(probe.shape, probe.dtype, (CPU, 0)),
            self.machine.function(probe.name),
        )
        _view(data, probe).fill(0)
        with self._awake():
            function(data)
            start = time.perf_counter()
            function(data)
            return time.perf_counter() - start

    def close(self) -> None:
        self._stop()
        del self.machine, self._owner, self._native, self._views, self._inputs

    @contextmanager
    def _awake(self) -> Iterator[None]:
        try:
            self._native.harness_set_running(True)
            yield
        finally:
            self._native.harness_set_running(False)


def _stop_threads(machine: VirtualMachine) -> None:
    """It holds the machine, so that the library outlives its threads."""
    machine.native.harness_stop_threads()


def _view(tensor: Any, spec: TensorSpec) -> np.ndarray:
    return array_at(tensor.data_ptr(), spec.dtype, spec.shape)
