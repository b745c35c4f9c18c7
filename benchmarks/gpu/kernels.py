"""Compiling, checking and timing each kernel alone."""

import ctypes
import os
import statistics
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint, c_void_p
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu.probes import holds, seeded
from harness.artifact import TensorSpec
from harness.emulator.host_build import host_kernels
from harness.errors import MachineError
from harness.runtime.device import Device
from harness.runtime.replay import Replay

Case = dict[str, Any]
_LAUNCHES_A_GRAPH, _GRAPHS, _KERNELS_A_FILE = 20, 5, 32
_STARTS_EARLY, _MOST_DYNAMIC_SHARED_BYTES = 6, 8  # From cuda.h.


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("dimensions", c_uint * 6),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


def compiled(cases: list[Case], folder: Path, arch: str | None) -> Iterator[tuple[Case, bytes]]:
    """Each case with its machine code, made on every core. No `arch` means the emulator."""
    batches: list[list[Case]] = [[]]
    for case in cases:
        if sum(len(member["variants"]) for member in batches[-1]) >= _KERNELS_A_FILE:
            batches.append([])
        batches[-1].append(case)
    pool = ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) - 1))
    try:
        images = pool.map(partial(_compile, folder, arch), batches)
        for batch, image in zip(batches, images, strict=True):
            yield from ((case, image) for case in batch)
    finally:
        pool.shutdown(cancel_futures=True)


def _compile(folder: Path, arch: str | None, batch: list[Case]) -> bytes:
    variants = [variant for case in batch for variant in case["variants"]]
    text = "\n".join([(folder / "templates.cu").read_text(), *(v["entry"] for v in variants), ""])
    if arch is None:
        return bytes(host_kernels(text))
    source = folder / f"{id(batch)}.cu"
    source.write_text(text)
    cubin = source.with_suffix(".cubin")
    subprocess.run(
        ["nvcc", "-w", "-std=c++17", f"-arch={arch}", "-cubin", source, "-o", cubin], check=True
    )
    return cubin.read_bytes()


class Kernels:
    """Each kernel is timed in a chain of its own launches, as a build would launch it."""

    def __init__(self, device: Device, starts_early: bool, is_timed: bool) -> None:
        self._device, self._starts_early, self._is_timed = device, starts_early, is_timed
        self._driver, self._modules = ctypes.CDLL("libcuda.so.1"), dict[bytes, c_void_p]()
        self._attribute = (c_uint * 18)(_STARTS_EARLY, 0, 1)

    def measure(self, case: Case, image: bytes) -> Iterator[dict[str, Any]]:
        if image not in self._modules:
            self._call(
                "cuModuleLoadData", byref(self._modules.setdefault(image, c_void_p())), image
            )
        specs = [TensorSpec("", dtype, tuple(shape)) for shape, dtype in case["tensors"]]
        inputs = [seeded(spec.shape, spec.dtype, seed) for seed, spec in enumerate(specs)]
        wanted = sorted({check["tensor"] for check in case["probes"]})
        replay = Replay(self._device, specs, specs)
        for position, variant in enumerate(case["variants"]):
            replay.record(self._work(self._modules[image], variant, replay.stream))
            results = dict(zip(wanted, replay.run(inputs, wanted, on_device=False), strict=True))
            times = [replay.gpu_milliseconds() for _ in range(_GRAPHS if self._is_timed else 0)]
            each = statistics.median(times) * 1e3 / _LAUNCHES_A_GRAPH if times else None
            yield {key: case[key] for key in ("model", "kind", "shape", "problem", "uses")} | {
                "tile": variant["tile"],
                "is_chosen": position == 0,
                "passed": holds(case["probes"], results),
                "microseconds": each,
            }
        replay.close()

    def _work(self, module: c_void_p, variant: dict[str, Any], stream: int) -> Any:
        function, size = c_void_p(), variant["shared_bytes"]
        self._call("cuModuleGetFunction", byref(function), module, variant["name"].encode())
        self._call("cuFuncSetAttribute", function, _MOST_DYNAMIC_SHARED_BYTES, size)
        grid = variant["blocks"], 1, 1, variant["threads"], 1, 1
        attributes = ctypes.addressof(self._attribute), self._starts_early
        config = _LaunchConfig(grid, size, stream, *attributes)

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
