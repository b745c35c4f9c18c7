"""The few calls of CUDA's runtime library that a session makes."""

import ctypes
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import Any

from harness.errors import MachineError

TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3
NON_BLOCKING, CAPTURE_THIS_THREAD = 1, 1
_CAPTURING, _REPLACE = 1, 1
_SIGNATURES: dict[str, list[Any]] = {
    "GetDevice": [c_void_p],
    "SetDevice": [c_int],
    "DeviceSynchronize": [],
    "GetLastError": [],
    "Malloc": [c_void_p, c_size_t],
    "Free": [c_void_p],
    "MallocHost": [c_void_p, c_size_t],
    "FreeHost": [c_void_p],
    "MemcpyAsync": [c_void_p, c_void_p, c_size_t, c_int, c_void_p],
    "MemsetAsync": [c_void_p, c_int, c_size_t, c_void_p],
    "StreamCreateWithFlags": [c_void_p, c_uint],
    "StreamSynchronize": [c_void_p],
    "StreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "StreamDestroy": [c_void_p],
    "StreamBeginCapture": [c_void_p, c_int],
    "StreamEndCapture": [c_void_p, c_void_p],
    "StreamGetCaptureInfo": [c_void_p] * 7,
    "StreamUpdateCaptureDependencies": [c_void_p, c_void_p, c_void_p, c_size_t, c_uint],
    "GraphInstantiate": [c_void_p, c_void_p, c_ulonglong],
    "GraphLaunch": [c_void_p, c_void_p],
    "GraphGetNodes": [c_void_p] * 3,
    "GraphGetEdges": [c_void_p] * 5,
    "GraphDebugDotPrint": [c_void_p, c_char_p, c_uint],
    "GraphDestroy": [c_void_p],
    "GraphExecDestroy": [c_void_p],
    "EventCreate": [c_void_p],
    "EventRecord": [c_void_p, c_void_p],
    "EventElapsedTime": [c_void_p, c_void_p, c_void_p],
    "EventDestroy": [c_void_p],
}


class CudaError(MachineError):
    """A call of CUDA failed."""


class Cudart:
    """Calls are named without their `cuda` prefix, and handles are integers."""

    def __init__(self, path: str) -> None:
        self.library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        self.library.cudaGetErrorString.restype = c_char_p
        self._functions = {name: getattr(self.library, f"cuda{name}") for name in _SIGNATURES}
        for name, function in self._functions.items():
            function.argtypes = _SIGNATURES[name]

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            self._functions["GetLastError"]()
            message = self.library.cudaGetErrorString(status).decode()
            raise CudaError(f"cuda{name} failed: {message}")

    def create(self, name: str, *arguments: Any) -> int:
        """For calls whose first parameter receives a handle or an address."""
        handle = c_void_p()
        self.call(name, byref(handle), *arguments)
        return handle.value or 0

    def current_device(self) -> int:
        index = c_int()
        self.call("GetDevice", byref(index))
        return index.value

    def end_capture(self, stream: int) -> int:
        graph = c_void_p()
        self.call("StreamEndCapture", stream, byref(graph))
        return graph.value or 0

    def capture_frontier(self, stream: int) -> list[int] | None:
        """The graph's nodes that the stream's next work will follow; None outside a capture."""
        status, nodes, count = c_int(), ctypes.POINTER(c_void_p)(), c_size_t()
        # Without a place for the edges' data, CUDA refuses to answer where there is any.
        results = byref(status), None, None, byref(nodes), byref(c_void_p()), byref(count)
        self.call("StreamGetCaptureInfo", stream, *results)
        return [nodes[n] for n in range(count.value)] if status.value == _CAPTURING else None

    def set_capture_frontier(self, stream: int, nodes: list[int]) -> None:
        array = (c_void_p * len(nodes))(*nodes)
        self.call("StreamUpdateCaptureDependencies", stream, array, None, len(nodes), _REPLACE)

    def milliseconds_between(self, start: int, stop: int) -> float:
        elapsed = c_float()
        self.call("EventElapsedTime", byref(elapsed), start, stop)
        return elapsed.value
