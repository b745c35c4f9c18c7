"""Memory for a GPU session's results, which is reused once the caller has dropped them.

On the host, fresh pages cost more than the copy that fills them. On the GPU, cudaMalloc is slow and
cudaFree waits for the whole device.
"""

import ctypes
import weakref
from collections import deque
from typing import Any

import numpy as np
import tvm_ffi

from harness.ops.dtypes import TensorSpec
from harness.runtime.device import Device
from harness.runtime.feeds import array_at
from harness.runtime.results import MOST_SPARES, WORTH_LENDING, Loan
from harness.runtime.vm import CUDA

_DEFAULT_STREAMS = (None, 0, 1)  # The ways in which DLPack consumers name the legacy stream.
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensorHead(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("device", ctypes.c_int32 * 2))


class _Buffer:
    def __init__(self, device: Device, size: int) -> None:
        self.address = device.cuda.create("Malloc", size or 1)
        self.is_read_on_other_streams = False
        weakref.finalize(self, _free, device, self.address).atexit = False


def _free(device: Device, address: int) -> None:
    with device.selected():
        device.cuda.call("Free", address)


class HostPool:
    """The host buffers of one output."""

    def __init__(self) -> None:
        self._spares: deque[np.ndarray] = deque(maxlen=MOST_SPARES)

    def copy_of(self, staged: np.ndarray) -> np.ndarray:
        if staged.nbytes < WORTH_LENDING:
            return staged.copy()
        buffer = self._spares.pop() if self._spares else np.empty_like(staged)
        np.copyto(buffer, staged)
        return np.asarray(Loan(buffer, buffer, self._spares))


class DeviceTensor:
    """A `tvm_ffi.Tensor` that notes which streams it is handed to."""

    def __init__(self, tensor: Any, buffer: _Buffer) -> None:
        self._tensor, self._buffer = tensor, buffer

    def __dlpack__(self, *, stream: Any = None, **options: Any) -> Any:
        self._buffer.is_read_on_other_streams |= stream not in _DEFAULT_STREAMS
        return self._tensor.__dlpack__(stream=stream, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_tensor"), name)


class DevicePool:
    """The device buffers of one output, which is written on `stream`."""

    def __init__(self, device: Device, spec: TensorSpec, stream: int, event: int) -> None:
        self._device, self._spec, self._stream, self._event = device, spec, stream, event
        self._spares: deque[_Buffer] = deque(maxlen=MOST_SPARES)

    def take(self) -> DeviceTensor:
        if self._spares:
            self._wait_for_readers(buffer := self._spares.popleft())
        else:
            buffer = _Buffer(self._device, self._spec.nbytes)
        view = array_at(buffer.address, self._spec.dtype, self._spec.shape)
        # numpy supplies a DLPack deleter that is safe on any thread. It never reads the memory.
        capsule = np.asarray(Loan(view, buffer, self._spares)).__dlpack__()
        head = _DLTensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))
        head.data, head.device[:] = buffer.address, (CUDA, self._device.index)
        return DeviceTensor(tvm_ffi.from_dlpack(capsule), buffer)

    def _wait_for_readers(self, buffer: _Buffer) -> None:
        """The caller's kernels may still be reading a result that it has dropped."""
        cuda = self._device.cuda
        if buffer.is_read_on_other_streams:
            # The consumer may have destroyed its stream, so no event can be recorded there.
            cuda.call("DeviceSynchronize")
            buffer.is_read_on_other_streams = False
        else:
            cuda.call("EventRecord", self._event, None)
            cuda.call("StreamWaitEvent", self._stream, self._event, 0)
