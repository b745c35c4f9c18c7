"""Checking and timing each kernel alone."""

import ctypes
import statistics
from collections.abc import Iterator
from ctypes import byref, c_uint, c_void_p
from typing import Any

from benchmarks.gpu.probes import holds, seeded
from harness.artifact import TensorSpec
from harness.errors import MachineError
from harness.runtime.device import Device
from harness.runtime.replay import Replay

_LAUNCHES_A_GRAPH, _GRAPHS = 20, 15


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("dimensions", c_uint * 6),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class Kernels:
    def __init__(self, device: Device, image: bytes, is_timed: bool) -> None:
        self._device, self._is_timed = device, is_timed
        self._driver, self._module = ctypes.CDLL("libcuda.so.1"), c_void_p()
        self._call("cuModuleLoadData", byref(self._module), image)

    def measure(self, case: dict[str, Any]) -> Iterator[dict[str, Any]]:
        specs = [TensorSpec("", dtype, tuple(shape)) for shape, dtype in case["tensors"]]
        inputs = [seeded(spec.shape, spec.dtype, seed) for seed, spec in enumerate(specs)]
        wanted = sorted({check["tensor"] for check in case["probes"]})
        for position, variant in enumerate(case["variants"]):
            replay = Replay(self._device, specs, specs)
            replay.record(self._work(variant, replay.stream))
            results = dict(zip(wanted, replay.run(inputs, wanted, on_device=False), strict=True))
            times = [replay.gpu_milliseconds() for _ in range(_GRAPHS if self._is_timed else 0)]
            replay.close()
            yield {key: case[key] for key in ("model", "kind", "shape", "uses")} | {
                "tile": variant["tile"],
                "is_chosen": position == 0,
                "passed": holds(case["probes"], results),
                "microseconds": statistics.median(times) * 1e3 / _LAUNCHES_A_GRAPH
                if times
                else None,
            }

    def _work(self, variant: dict[str, Any], stream: int) -> Any:
        function = c_void_p()
        self._call("cuModuleGetFunction", byref(function), self._module, variant["name"].encode())
        config = _LaunchConfig((variant["blocks"], 1, 1, variant["threads"], 1, 1), 0, stream)

        def work(tensors: list[Any]) -> list[Any]:
            pointers = [c_void_p(tensor.data_ptr()) for tensor in tensors]
            arguments = (c_void_p * len(pointers))(*map(ctypes.addressof, pointers))
            for _ in range(_LAUNCHES_A_GRAPH if self._is_timed else 1):
                self._call("cuLaunchKernelEx", byref(config), function, arguments, None)
            return tensors

        return work

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise MachineError(f"{name} failed with status {status}.")
