"""The CUDA graph executor: one call, captured over fixed buffers on its own stream."""

import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm_ffi

from harness.errors import InputError, MachineError
from harness.ops.checks import STATUS
from harness.ops.dtypes import TensorSpec
from harness.runtime import cudart
from harness.runtime.device import Device
from harness.runtime.feeds import array_at, require_match
from harness.runtime.pools import DevicePool, HostPool
from harness.runtime.vm import CUDA, empty_tensor
from harness.support.diagnostics import log

Work = Callable[[list[Any]], list[Any]]


@dataclass
class _Resources:
    """All that lives on the GPU. TVM and TensorRT select a device as they free their parts."""

    device: Device
    handles: ExitStack = field(default_factory=ExitStack)
    work: Work = list
    inputs: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    pools: list[DevicePool] = field(default_factory=list)

    def release(self) -> None:
        with self.device.selected():
            self.handles.close()
            self.work, self.inputs, self.outputs, self.pools = list, [], [], []


class CudaGraphExecutor:
    """An executor. Give it its work with `record` before the first `run`.

    `graph` is the captured cudaGraph_t. Where it is None, `capture_obstacle` says why.
    """

    def __init__(
        self,
        device: Device,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        checked_inputs: Collection[str] = (),
    ) -> None:
        self._checked_inputs = checked_inputs
        self.device, self._cuda = device, device.cuda
        self._input_specs, self._output_specs = inputs, outputs
        self._held = _Resources(device)
        self._release = weakref.finalize(self, self._held.release)
        self._release.atexit = False  # By then CUDA may have shut down.
        with device.selected():
            self.stream = self._own("StreamCreateWithFlags", "StreamDestroy", cudart.NON_BLOCKING)
            *self._events, reuse = (self._own("EventCreate", "EventDestroy") for _ in range(3))
            self._held.inputs = list(map(self.tensor, inputs))
            self._staged_inputs, self._staged_outputs = (
                list(map(self._pinned, specs)) for specs in (inputs, outputs)
            )
        self._held.pools = [DevicePool(device, spec, self.stream, reuse) for spec in outputs]
        self._host_pools = [HostPool() for _ in outputs]
        self.graph: int | None = None
        self._instance: int | None = None
        self.capture_obstacle: str | None = None

    def tensor(self, spec: TensorSpec) -> Any:
        with self.device.selected():
            return empty_tensor(spec.shape, spec.dtype, (CUDA, self.device.index))

    def record(self, work: Work, obstacle: str | None = None) -> None:
        """`work` puts its launches on `stream`, and returns the tensors that they will fill."""
        with self.device.selected():
            self._held.work, self.capture_obstacle = work, obstacle
            self.graph = self._instance = None
            self._cuda.call("StreamSynchronize", None)  # Weights travel on the default stream.
            if obstacle is not None:
                return
            for spec, tensor in zip(self._input_specs, self._held.inputs, strict=True):
                self._cuda.call("MemsetAsync", tensor.data_ptr(), 0, spec.nbytes, self.stream)
            # A first run loads kernels and lets engines set themselves up, which a capture forbids.
            self._launch()
            self.synchronise()
            try:
                self.graph, self._instance = self._captured()
            except (MachineError, RuntimeError) as error:
                self.capture_obstacle = str(error)
                log.warning("Calls use plain launches, since a CUDA graph failed: %s", error)

    def run(self, inputs: list[Any], wanted: list[int], on_device: bool) -> list[Any]:
        borrowed = []
        with self.device.selected():
            try:
                for position, tensor in enumerate(inputs):
                    borrowed.append(self._upload(position, tensor))
                self._launch()
                results = [self._download(position, on_device) for position in wanted]
            finally:
                self.synchronise()
        return [
            self._host_pools[position].copy_of(result) if isinstance(result, np.ndarray) else result
            for position, result in zip(wanted, results, strict=True)
        ]

    def host_input(self, position: int) -> np.ndarray:
        """The last call's values of a checked input, even one that was given on the GPU."""
        return self._staged_inputs[position]

    def gpu_milliseconds(self) -> float:
        """Run again on the last inputs, and time the GPU's work with no transfers."""
        with self.device.selected():
            self._cuda.call("EventRecord", self._events[0], self.stream)
            self._launch()
            self._cuda.call("EventRecord", self._events[1], self.stream)
            self.synchronise()
            return self._cuda.milliseconds_between(*self._events)

    def synchronise(self) -> None:
        self._cuda.call("StreamSynchronize", self.stream)

    def close(self) -> None:
        self._release()
        self._host_pools = []

    def _own(self, create: str, destroy: str, *arguments: Any) -> int:
        handle = self._cuda.create(create, *arguments)
        self._held.handles.callback(self._cuda.call, destroy, handle)
        return handle

    def _pinned(self, spec: TensorSpec) -> np.ndarray:
        return array_at(
            self._own("MallocHost", "FreeHost", spec.nbytes or 1), spec.dtype, spec.shape
        )

    def _launch(self) -> None:
        if self._instance is not None:
            self._cuda.call("GraphLaunch", self._instance, self.stream)
            return
        with tvm_ffi.use_raw_stream(tvm_ffi.Device(CUDA, self.device.index), self.stream):
            self._held.outputs = self._held.work(self._held.inputs)

    def _captured(self) -> tuple[int, int]:
        self._cuda.call("StreamBeginCapture", self.stream, cudart.CAPTURE_THIS_THREAD)
        try:
            self._launch()
        except BaseException:
            with suppress(cudart.CudaError):
                self._cuda.call("GraphDestroy", self._cuda.end_capture(self.stream))
            raise
        graph = self._cuda.end_capture(self.stream)
        self._held.handles.callback(self._cuda.call, "GraphDestroy", graph)
        return graph, self._own("GraphInstantiate", "GraphExecDestroy", graph, 0)

    def _copy(self, to: int, source: int, spec: TensorSpec, kind: int) -> None:
        if size := spec.nbytes:
            self._cuda.call("MemcpyAsync", to, source, size, kind, self.stream)

    def _upload(self, position: int, tensor: Any) -> Any:
        """Returns what must stay alive until the stream is done. A graph keeps its addresses, so
        even a tensor that is on the GPU is copied."""
        spec, to = self._input_specs[position], self._held.inputs[position].data_ptr()
        if isinstance(tensor, np.ndarray):
            np.copyto(self._staged_inputs[position], tensor)
            self._copy(to, self._staged_inputs[position].ctypes.data, spec, cudart.TO_DEVICE)
            return None
        if tuple(tensor.__dlpack_device__()) != (CUDA, self.device.index):
            raise InputError(
                f"Input '{spec.name}' is not on the CPU or on GPU {self.device.index}."
            )
        # Naming our stream makes it wait for the one that produces the tensor.
        borrowed = tvm_ffi.from_dlpack(tensor.__dlpack__(stream=self.stream))
        require_match(spec, str(borrowed.dtype), borrowed.shape)
        if not borrowed.is_contiguous():
            raise InputError(f"Input '{spec.name}' is on the GPU, and so must be contiguous.")
        self._copy(to, borrowed.data_ptr(), spec, cudart.ON_DEVICE)
        if spec.name in self._checked_inputs:
            self._copy(self._staged_inputs[position].ctypes.data, to, spec, cudart.TO_HOST)
        return borrowed

    def _download(self, position: int, on_device: bool) -> Any:
        spec, source = self._output_specs[position], self._held.outputs[position].data_ptr()
        if on_device and spec.name != STATUS:
            result = self._held.pools[position].take()
            self._copy(result.data_ptr(), source, spec, cudart.ON_DEVICE)
            return result
        self._copy(self._staged_outputs[position].ctypes.data, source, spec, cudart.TO_HOST)
        return self._staged_outputs[position]
