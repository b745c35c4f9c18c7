"""Running on the CPU."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tvm_ffi

from harness.artifact import Artifact, TensorSpec
from harness.machine import allowed_cpus, usable_threads
from harness.runtime.feeds import array_at, require_on_host
from harness.runtime.vm import CPU, Loaded, VirtualMachine, empty_tensor, require_runnable

_ANY_OF_THESE_CPUS = -3  # TVM's affinity mode kSpecifyThreadShareAllCore.


class CpuExecutor:
    """TVM keeps a pool for each calling thread, and pins that thread. So a session has its own."""

    def __init__(self, artifact: Artifact, threads: int | None, loaded: Loaded) -> None:
        require_runnable(artifact)
        self.threads = usable_threads(threads)
        self._specs, self._results = artifact.manifest.inputs, artifact.manifest.library_outputs
        self._machine = VirtualMachine(artifact, (CPU, 0), loaded)
        self._inputs = [empty_tensor(spec.shape, spec.dtype, (CPU, 0)) for spec in self._specs]
        self._views = list(map(_view, self._inputs, self._specs))
        self._thread = ThreadPoolExecutor(1, "harness-session")
        configure = tvm_ffi.get_global_func("runtime.config_threadpool")
        cpus = [str(cpu) for cpu in allowed_cpus()]
        self._thread.submit(configure, _ANY_OF_THESE_CPUS, self.threads, cpus).result()

    def run(self, inputs: list[Any], wanted: list[int], on_device: bool) -> list[Any]:
        require_on_host(self._specs, inputs)
        return self._thread.submit(self._compute, inputs, wanted).result()

    def _compute(self, inputs: list[np.ndarray], wanted: list[int]) -> list[np.ndarray]:
        for view, array in zip(self._views, inputs, strict=True):
            np.copyto(view, array)
        outputs = self._machine(self._inputs)
        return [_view(outputs[index], self._results[index]).copy() for index in wanted]

    def close(self) -> None:
        self._thread.shutdown()
        del self._machine, self._views, self._inputs


def _view(tensor: Any, spec: TensorSpec) -> np.ndarray:
    return array_at(tensor.data_ptr(), spec.dtype, spec.shape)
