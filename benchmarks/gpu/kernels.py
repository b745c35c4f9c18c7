"""Compiling, checking and timing each kernel alone."""

import ctypes
import math
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint, c_void_p
from functools import partial
from pathlib import Path
from typing import Any

from cuda.pathfinder import find_nvidia_binary_utility

from benchmarks.gpu.probes import outcome, seeded
from benchmarks.gpu.results import Row
from harness.errors import CheckError, MachineError
from harness.ops.dtypes import TensorSpec
from harness.runtime.device import Device
from harness.runtime.graph_executor import CudaGraphExecutor

_LAUNCHES_A_GRAPH, _GRAPHS, _KERNELS_A_FILE = 20, 9, 32
_STARTS_EARLY, _MOST_DYNAMIC_SHARED_BYTES = 6, 8  # From cuda.h.


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("dimensions", c_uint * 6),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


def measure_kernels(
    payload: Path, plan: Row, part: Row, device: Device, obstacle: str | None
) -> Iterator[Row]:
    """Yields two rows for each of the part's kernels: which it is, and then how it did."""
    if not (nvcc := shutil.which("nvcc") or find_nvidia_binary_utility("nvcc")):
        raise MachineError("Kernels are compiled here to be run alone, which needs nvcc.")
    names = set(part["names"])
    batches = [
        batch
        for batch in _batches(plan["cases"])
        if any(variant["name"] in names for case in batch for variant in case["variants"])
    ]
    command = [str(nvcc), "-w", "-std=c++17", f"-arch={plan['arch']}", f"-I{payload / 'kernels'}"]
    compile_ = partial(_compile, payload, command, "ptx" if part["emulate"] else "cubin")
    kernels = _Kernels(device, plan["starts_early"], part, obstacle)
    pool = ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) - 1))
    with device.selected():  # The driver's calls need its context.
        for batch, image in zip(batches, pool.map(compile_, batches), strict=True):
            for case in batch:
                if time.time() > part.get("deadline", math.inf):
                    return
                yield from kernels.measure(case, names, image)


def _batches(cases: list[Row]) -> list[list[Row]]:
    batches: list[list[Row]] = [[]]
    for case in cases:
        if sum(len(member["variants"]) for member in batches[-1]) >= _KERNELS_A_FILE:
            batches.append([])
        batches[-1].append(case)
    return batches


def _compile(folder: Path, command: list[str], kind: str, batch: list[Row]) -> bytes | CheckError:
    """The image is kept, for the child that takes over after a failure."""
    variants = [variant for case in batch for variant in case["variants"]]
    source = folder / f"{variants[0]['name']}.cu"
    image, unfinished = source.with_suffix(f".{kind}"), source.with_suffix(".partial")
    if not image.exists():
        lines = '#include "entry.cuh"', *(v["entry"] for v in variants), ""
        source.write_text("\n".join(lines))
        arguments = [*command, f"-{kind}", str(source), "-o", str(unfinished)]
        result = subprocess.run(arguments, capture_output=True, text=True)
        if result.returncode:
            return CheckError(f"nvcc failed: {result.stderr[:1000]}")
        unfinished.rename(image)
    return image.read_bytes()


class _Kernels:
    """Each kernel is timed in a chain of its own launches, as a build would launch it."""

    def __init__(self, device: Device, starts_early: bool, part: Row, obstacle: str | None) -> None:
        self._device, self._starts_early, self._obstacle = device, starts_early, obstacle
        self._is_timed = part.get("is_timed", False)
        self._driver = device.cuda.library if part["emulate"] else ctypes.CDLL("libcuda.so.1")
        self._modules = dict[bytes, c_void_p]()
        self._attribute = (c_uint * 18)(_STARTS_EARLY, 0, 1)

    def measure(self, case: Row, names: set[str], image: bytes | CheckError) -> Iterator[Row]:
        specs = [TensorSpec("", dtype, tuple(shape)) for shape, dtype in case["tensors"]]
        inputs = [seeded(spec.shape, spec.dtype, seed) for seed, spec in enumerate(specs)]
        executor = CudaGraphExecutor(self._device, specs, specs)
        for position, variant in enumerate(case["variants"]):
            if variant["name"] not in names:
                continue
            yield (
                {key: case[key] for key in ("model", "kind", "shape", "problem", "uses")}
                | {key: variant[key] for key in ("name", "tile")}
                | {"is_chosen": position == 0, "microseconds": None}
            )
            if isinstance(image, CheckError):
                yield {"passed": False, "failure": str(image)}
                continue
            executor.record(
                self._work(self._module(image), variant, executor.stream), self._obstacle
            )
            wanted = sorted({check["tensor"] for check in case["probes"]})
            results = dict(zip(wanted, executor.run(inputs, wanted, on_device=False), strict=True))
            times = [executor.gpu_milliseconds() for _ in range(_GRAPHS if self._is_timed else 0)]
            each = statistics.median(times) * 1e3 / _LAUNCHES_A_GRAPH if times else None
            facts = {"microseconds": each, "captured": executor.graph is not None}
            yield outcome(case["probes"], results) | facts
        executor.close()

    def _module(self, image: bytes) -> c_void_p:
        if image not in self._modules:
            self._call("cuModuleLoadData", byref(module := c_void_p()), image)
            self._modules[image] = module
        return self._modules[image]

    def _work(self, module: c_void_p, variant: Row, stream: int) -> Any:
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
