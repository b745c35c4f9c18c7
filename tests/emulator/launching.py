"""Launching kernels through CUDA's driver API, each time in a process of its own."""

import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from ctypes import byref, c_int, c_size_t, c_void_p
from dataclasses import dataclass

from benchmarks.gpu.driver import Driver, as_engine
from harness.emulator.device import EmulatedDevice
from harness.emulator.trace import Trace
from harness.ops.dtypes import TensorSpec
from harness.runtime.device import Device
from harness.runtime.model import Model

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__])


@dataclass(frozen=True)
class Launch:
    kernel: str
    blocks: int = 1
    threads: int = 32
    starts_early: bool = False
    is_unordered: bool = False  # In the graph, it does not follow the launch before it.


def run(ptx, launches, arrays, on_gpu=False):
    """Every kernel gets all the arrays. Returns their new values, and the emulator's trace."""
    with ProcessPoolExecutor(1, _PROCESSES) as process:
        return process.submit(_run, ptx, launches, arrays, on_gpu).result()


def _run(ptx, launches, arrays, on_gpu):
    if on_gpu:
        return _results(Device(), ptx, launches, arrays), None
    device = EmulatedDevice(121)
    try:
        results = _results(device, ptx, launches, arrays, device.start_trace)
        return results, Trace.parse(device.stop_trace())
    finally:
        device.raise_fault()


def _results(device, ptx, launches, arrays, before_run=lambda: None):
    specs, driver = [TensorSpec("", str(a.dtype), a.shape) for a in arrays], Driver(device)
    module = driver.create("cuModuleLoadData", ptx.encode())
    functions = {launch.kernel: driver.kernel(module, launch.kernel) for launch in launches}

    def frontier(stream):
        nodes, count = ctypes.POINTER(c_void_p)(), c_size_t()
        answers = byref(c_int()), None, None, byref(nodes), byref(c_void_p()), byref(count)
        driver.call("cuStreamGetCaptureInfo_v3", stream, *answers)
        return nodes[: count.value]

    def set_frontier(stream, nodes):
        listed = (c_void_p * len(nodes))(*nodes)
        driver.call("cuStreamUpdateCaptureDependencies", stream, listed, len(nodes), 1)

    def enqueue(addresses, stream):
        for launch in launches:
            if others := launch.is_unordered and frontier(stream):
                set_frontier(stream, [])
            sizes = launch.blocks, launch.threads, 0
            driver.launch(functions[launch.kernel], addresses, stream, *sizes, launch.starts_early)
            if others:
                set_frontier(stream, others + frontier(stream))

    model = Model.of_engine(as_engine(enqueue), device, specs)
    before_run()
    return model.run(arrays, range(len(arrays)))
