"""A stand-in for TensorRT's execution context: ONNX Runtime plays the region."""

import ctypes
from pathlib import Path
from typing import Any

import numpy as np

from harness.artifact.manifest import RegionSpec
from harness.emulator.fp16 import round_every_half
from harness.errors import EmulationError
from harness.frontend import ort, source
from harness.ops.dtypes import byte_size

_ALIGNMENT = 256
_HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class StandInContext:
    """It refuses what NVIDIA's documentation forbids."""

    def __init__(self, file: Path, region: RegionSpec, cuda: Any) -> None:
        model = source.load(file)
        round_every_half(model)
        self._session = ort.open_session(model, optimise=False)
        self._region, self._cuda = region, cuda
        self._specs = {spec.name: spec for spec in (*region.inputs, *region.outputs)}
        self._addresses: dict[str, int] = {}
        self._launches: dict[tuple[int, ...], Any] = {}

    def set_tensor_address(self, name: str, address: int) -> bool:
        if name not in self._specs:
            raise EmulationError(f"The engine has no tensor named '{name}'.")
        if address % _ALIGNMENT:
            raise EmulationError(f"'{name}' has a misaligned address: TensorRT needs {_ALIGNMENT}.")
        size = ctypes.c_size_t(self._specs[name].nbytes)
        if not self._cuda.emulator_holds(ctypes.c_void_p(address), size):
            raise EmulationError(f"'{name}' does not lie within the device's memory.")
        self._addresses[name] = address
        return True

    def execute_async_v3(self, stream: int) -> bool:
        if unset := self._specs.keys() - self._addresses.keys():
            raise EmulationError(
                f"An engine starts with an unset binding: {', '.join(sorted(unset))}."
            )
        if not stream:
            raise EmulationError("An engine starts on the default stream, which adds syncs.")
        is_capturing = ctypes.c_int()
        self._cuda.cuStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(is_capturing))
        if is_capturing.value and not self._launches:
            raise EmulationError("An engine is captured before it has run once.")
        addresses = tuple(self._addresses[name] for name in self._specs)
        launch = self._launches.setdefault(addresses, _HostFunction(lambda _: self._run(addresses)))
        return not self._cuda.cuLaunchHostFunc(ctypes.c_void_p(stream), launch, None)

    def _run(self, addresses: tuple[int, ...]) -> None:
        arrays = {
            spec.name: array_at(address, spec.dtype, spec.shape)
            for spec, address in zip(self._specs.values(), addresses, strict=True)
        }
        feeds = {spec.name: arrays[spec.name] for spec in self._region.inputs}
        names = [spec.name for spec in self._region.outputs]
        for name, array in arrays.items():
            place, size = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
            self._cuda.emulator_touch(place, size, name in names)
        try:
            for name in names:
                if any(np.shares_memory(arrays[name], arrays[n]) for n in arrays if n != name):
                    raise ValueError(f"'{name}' overlaps another of its tensors")
            for name, result in zip(names, self._session.run(names, feeds), strict=True):
                np.copyto(arrays[name], result, casting="no")
        except Exception as error:  # Nothing can be raised through the C library that calls this.
            self._cuda.emulator_fail(f"the engine of {self._region.onnx}: {error}".encode())


def array_at(address: int, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """A writable view of memory that something else keeps alive."""
    size = byte_size(dtype, shape)
    if size == 0:
        return np.empty(shape, dtype)
    memory = memoryview((ctypes.c_char * size).from_address(address))
    return np.frombuffer(memory, dtype).reshape(shape)
