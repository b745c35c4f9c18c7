"""The stand-in GPU. Once made, it is the only CUDA that TVM can use in its process."""

import ctypes
import functools
import os
from contextlib import suppress

from harness.artifact.manifest import KernelSpec, RegionSpec
from harness.artifact.store import Artifact
from harness.backends.tensorrt.engine import Engine
from harness.emulator.host_build import DRIVER, RUNTIME, stand_in_folder, tvm_cuda_library
from harness.errors import EmulationError, MachineError
from harness.runtime.device import Device
from harness.runtime.vm import load_library
from harness.support.machine import Gpu
from harness.support.toolchain import CUDA_MAJOR

_COUNTERS = (
    "kernel_launches",
    "graph_launches",
    "captures",
    "allocations",
    "synchronisations",
    "longest_path",
)


@functools.cache
def _stand_in() -> ctypes.CDLL:
    with suppress(OSError):
        ctypes.CDLL(str(tvm_cuda_library()), os.RTLD_NOLOAD)
        raise MachineError(
            "TVM already uses the real CUDA in this process. Make the emulated device first, "
            "or use harness.load(..., emulate=True), which starts a process of its own."
        )
    folder = stand_in_folder()
    load_library("libtvm_runtime.so")
    ctypes.CDLL(str(folder / RUNTIME))
    # NVIDIA's libraries may be loaded already: tvm_ffi imports torch, which brings them. With
    # DEEPBIND, TVM's CUDA library finds the stand-in's functions before theirs.
    library = ctypes.CDLL(str(folder / DRIVER), os.RTLD_DEEPBIND)
    library.emulator_fault.restype = library.emulator_stop_trace.restype = ctypes.c_char_p
    library.emulator_holds.restype = ctypes.c_bool
    library.emulator_statistics.restype = ctypes.POINTER(ctypes.c_long)
    return library


class EmulatedDevice(Device):
    """`library` has the functions of both CUDA's driver and its runtime."""

    def __init__(self, capability: int = 80, index: int = 0) -> None:
        self.library, self._capability = _stand_in(), capability
        self.library.emulator_set_capability(capability)
        super().__init__(index)

    def _find_gpu(self, index: int) -> Gpu:
        return Gpu("emulator", self._capability, CUDA_MAJOR)

    def _runtime_library(self) -> str:
        return self.library._name

    def kernel_image(self, artifact: Artifact, kernels: KernelSpec) -> bytes:
        return artifact.read(kernels.ptx) + b"\0"

    def engine(self, artifact: Artifact, region: RegionSpec) -> Engine:
        from harness.emulator.engine import StandInContext  # Only engines need ONNX Runtime.

        context = StandInContext(artifact.folder / region.onnx, region, self.library)
        return Engine(context, [*region.inputs, *region.outputs])

    def statistics(self) -> dict[str, int]:
        return dict(zip(_COUNTERS, self.library.emulator_statistics(), strict=False))

    def start_trace(self) -> None:
        self.library.emulator_start_trace()

    def stop_trace(self) -> str:
        """The launches that have run since `start_trace`, for `Trace.parse`."""
        return self.library.emulator_stop_trace().decode()

    def raise_fault(self) -> None:
        if fault := self.library.emulator_fault():
            if fault == b"out of memory":
                raise MachineError("The emulator is out of memory.")
            raise EmulationError(f"The emulator caught {fault.decode(errors='replace')}.")
