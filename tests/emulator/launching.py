"""Launching kernels through CUDA's driver API, each time in a process of its own."""

import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from ctypes import byref, c_uint, c_void_p
from dataclasses import dataclass

import numpy as np

from harness.emulator.device import EmulatedDevice
from harness.emulator.trace import Trace
from harness.ops.dtypes import TensorSpec
from harness.runtime.device import Device
from harness.runtime.graph_executor import CudaGraphExecutor

_STARTS_EARLY = 6  # From cuda.h.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__])


@dataclass(frozen=True)
class Launch:
    kernel: str
    blocks: int = 1
    threads: int = 32
    starts_early: bool = False
    is_unordered: bool = False  # In the graph, it does not follow the launch before it.


class _Config(ctypes.Structure):
    _fields_ = (
        ("dimensions", c_uint * 6),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


def run(ptx, launches, arrays, on_gpu=False):
    """Every kernel gets all the arrays. Returns their new values, and the emulator's trace."""
    with ProcessPoolExecutor(1, _PROCESSES) as process:
        return process.submit(_run, ptx, launches, arrays, on_gpu).result()


def _run(ptx, launches, arrays, on_gpu):
    if on_gpu:
        return _results(Device(), ctypes.CDLL("libcuda.so.1"), ptx, launches, arrays), None
    device = EmulatedDevice(121)
    try:
        results = _results(device, device.library, ptx, launches, arrays, device.start_trace)
        return results, Trace.parse(device.stop_trace())
    finally:
        device.raise_fault()


def _results(device, driver, ptx, launches, arrays, before_run=lambda: None):
    specs = [TensorSpec("", str(array.dtype), array.shape) for array in arrays]
    executor, module = CudaGraphExecutor(device, specs, specs), c_void_p()
    assert not driver.cuModuleLoadData(byref(module), ptx.encode())
    functions = {launch.kernel: c_void_p() for launch in launches}
    for name, function in functions.items():
        assert not driver.cuModuleGetFunction(byref(function), module, name.encode())

    def work(tensors):
        pointers = [c_void_p(tensor.data_ptr()) for tensor in tensors]
        arguments = (c_void_p * len(pointers))(*map(ctypes.addressof, pointers))
        attribute = (c_uint * 18)(_STARTS_EARLY, 0, 1)
        for launch in launches:
            others = device.cuda.capture_frontier(executor.stream) if launch.is_unordered else None
            if others:
                device.cuda.set_capture_frontier(executor.stream, [])
            shape = launch.blocks, 1, 1, launch.threads, 1, 1
            attributes = ctypes.addressof(attribute), launch.starts_early
            config = _Config(shape, 0, executor.stream, *attributes)
            function = functions[launch.kernel]
            assert not driver.cuLaunchKernelEx(byref(config), function, arguments, None)
            if others:
                ends = others + device.cuda.capture_frontier(executor.stream)
                device.cuda.set_capture_frontier(executor.stream, ends)
        return tensors

    executor.record(work)
    before_run()
    return executor.run(list(map(np.ascontiguousarray, arrays)), list(range(len(arrays))), False)
