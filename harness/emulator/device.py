"""The stand-in GPU. Once made, it is the only CUDA that its process can have."""

import ctypes

from harness.artifact import Artifact, KernelSpec, RegionSpec
from harness.emulator.host_build import host_kernels, stand_in_libraries
from harness.errors import EmulationError
from harness.machine import find_gpu
from harness.runtime.device import Device
from harness.trt.engine import Engine

_COUNTERS = (
    "kernel_launches",
    "graph_launches",
    "captures",
    "allocations",
    "synchronisations",
    "longest_path",
)


class EmulatedDevice(Device):
    def __init__(self, capability: int = 80) -> None:
        self._paths = stand_in_libraries()
        # The loader gives whoever asks for these names the libraries that it already has.
        self.library, _ = (ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL) for path in self._paths)
        self.library.emulator_set_capability(capability)
        self.library.emulator_fault.restype = ctypes.c_char_p
        self.library.emulator_holds.restype = ctypes.c_bool
        self.library.emulator_statistics.restype = ctypes.POINTER(ctypes.c_long)
        find_gpu.cache_clear()
        super().__init__()

    def _runtime_library(self) -> str:
        return str(self._paths[0])

    def kernel_image(self, artifact: Artifact, kernels: KernelSpec) -> bytes:
        return bytes(host_kernels((artifact.folder / kernels.source).read_text())) + b"\0"

    def engine(self, artifact: Artifact, region: RegionSpec) -> Engine:
        from harness.emulator.engine import StandInContext  # Only engines need ONNX Runtime.

        context = StandInContext(artifact.folder / region.onnx, region, self.library)
        return Engine(context, [*region.inputs, *region.outputs])

    def statistics(self) -> dict[str, int]:
        return dict(zip(_COUNTERS, self.library.emulator_statistics(), strict=False))

    def raise_fault(self) -> None:
        if fault := self.library.emulator_fault():
            raise EmulationError(f"The emulator caught {fault.decode(errors='replace')}.")
