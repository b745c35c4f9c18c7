"""A GPU: its CUDA library, the code that it can load, and its engines."""

from collections.abc import Iterator
from contextlib import contextmanager

from harness.artifact.manifest import KernelSpec, RegionSpec
from harness.artifact.store import Artifact
from harness.backends.tensorrt.engine import Engine, open_region
from harness.errors import InputError, MachineError
from harness.runtime.cudart import Cudart
from harness.runtime.vm import load_library
from harness.support.diagnostics import log
from harness.support.machine import Gpu, find_gpu
from harness.support.options import compute_capability
from harness.support.toolchain import INSTALL_CUDA, cuda_runtime_library, require_recent_driver


class Device:
    """The emulator replaces `_find_gpu`, `_runtime_library`, `kernel_image` and `engine`."""

    def __init__(self, index: int = 0) -> None:
        gpu = self._find_gpu(index)
        if gpu is None:
            raise MachineError(
                f"This artifact needs an NVIDIA GPU, and device {index} was not found. "
                "Add --emulate (emulate=True) to check its numbers on the CPU."
            )
        require_recent_driver(gpu.driver_cuda_major)
        self.index, self.gpu = index, gpu
        try:
            self.cuda = Cudart(self._runtime_library())
        except OSError as error:
            raise MachineError(
                f"Cannot load CUDA's runtime: {error}. Run: {INSTALL_CUDA}"
            ) from error
        load_library("libtvm_runtime.so")
        load_library("libtvm_runtime_cuda.so")

    @contextmanager
    def selected(self) -> Iterator[None]:
        """CUDA keeps a current device for each thread, and the caller's own work relies on it."""
        before = self.cuda.current_device()
        self.cuda.call("SetDevice", self.index)
        try:
            yield
        finally:
            if before != self.index:
                self.cuda.call("SetDevice", before)

    def _find_gpu(self, index: int) -> Gpu | None:
        return find_gpu(index)

    def _runtime_library(self) -> str:
        return cuda_runtime_library()

    def kernel_image(self, artifact: Artifact, kernels: KernelSpec) -> bytes:
        name = choose_image(kernels, self.gpu.capability)
        if name == kernels.ptx:
            log.warning(
                "The kernels are built for %s, so the driver compiles them for %s. "
                "Compile with --arch %s to skip that.",
                *(kernels.arch, self.gpu.name, self.gpu.arch),
            )
        return artifact.read(name) + b"\0"

    def engine(self, artifact: Artifact, region: RegionSpec) -> Engine:
        return open_region(artifact, region, self.index)


def choose_image(kernels: KernelSpec, capability: int) -> str:
    """A cubin runs on later GPUs of its own generation, Jetson's apart; PTX on any later one."""
    built_for, jetsons = compute_capability(kernels.arch), {87, 110}
    if capability < built_for:
        raise InputError(
            f"The kernels are built for {kernels.arch} and later, and this GPU is sm_{capability}. "
            f"Compile again with --arch sm_{capability}."
        )
    is_family = capability // 10 == built_for // 10 and not jetsons & {capability, built_for}
    return kernels.cubin if is_family or capability == built_for else kernels.ptx
