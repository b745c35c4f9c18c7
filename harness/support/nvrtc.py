"""NVRTC for CUDA 12 or 13. NVIDIA's bindings serve only the one that they were built for."""

import ctypes
import functools
import importlib.util
import os
from pathlib import Path

from harness.errors import MachineError
from harness.support.toolchain import INSTALL_CUDA, cuda_include_folders
from harness.support.wheels import site_with

# The releases of each part: those of JetPack 6, and the later ones that Blackwell needs.
_CUDA_12 = {
    "nvrtc": ("12.6.85", "12.9.86"),
    "runtime": ("12.6.77", "12.9.79"),
    "nvcc": ("12.6.85", "12.9.86"),
    "cccl": ("12.6.77", "12.9.27"),
}


class Nvrtc:
    def __init__(self, path: str) -> None:
        try:
            self._library = library = ctypes.CDLL(path)
        except OSError as error:
            raise MachineError(f"NVRTC is not installed ({error}). Run: {INSTALL_CUDA}") from error
        major, minor, count = (ctypes.c_int() for _ in range(3))
        library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        library.nvrtcGetSupportedArchs(known := (ctypes.c_int * count.value)())
        self.version, self.capabilities = f"{major.value}.{minor.value}", list(known)

    def compile(self, source: str, flags: list[str]) -> tuple[bytes, bytes, str]:
        """The cubin, the PTX and the log."""
        library, program = self._library, ctypes.c_void_p()
        library.nvrtcCreateProgram(
            ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None
        )

        def fetch(kind: str) -> bytes:
            getattr(library, f"nvrtcGet{kind}Size")(
                program, ctypes.byref(size := ctypes.c_size_t())
            )
            content = ctypes.create_string_buffer(size.value)
            getattr(library, f"nvrtcGet{kind}")(program, content)
            return content.raw

        try:
            options = (ctypes.c_char_p * len(flags))(*map(os.fsencode, flags))
            status = library.nvrtcCompileProgram(program, len(flags), options)
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status:
                raise RuntimeError(f"NVRTC rejects the generated kernels:\n{log}")
            return fetch("CUBIN"), fetch("PTX").rstrip(b"\0"), log
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))


def _part_of_cuda_12(part: str, capability: int) -> Path:
    release = _CUDA_12[part][capability >= 100]
    return site_with(f"nvidia-cuda-{part}-cu12", release) / "nvidia" / f"cuda_{part}"


def header_folders(cuda_version: int, capability: int) -> list[str]:
    if cuda_version != 12:
        return cuda_include_folders()
    parts = (_part_of_cuda_12(part, capability) for part in ("runtime", "nvcc", "cccl"))
    return [str(part / "include") for part in parts]


@functools.cache
def load_nvrtc(cuda_version: int = 13, capability: int = 0) -> Nvrtc:
    """Not by cuda.pathfinder, which would return whichever one PyTorch has loaded."""
    name = f"libnvrtc.so.{cuda_version}"
    if cuda_version == 12:
        folders = [_part_of_cuda_12("nvrtc", capability) / "lib"]
    else:
        spec = importlib.util.find_spec("nvidia")
        folders = [
            Path(root, "cu13/lib") for root in (spec and spec.submodule_search_locations) or ()
        ]
        folders.append(Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "lib64"))
    folder = next((folder for folder in folders if (folder / name).exists()), None)
    for builtins in folder.glob("libnvrtc-builtins.so.*.*") if folder else ():
        ctypes.CDLL(str(builtins))  # NVRTC opens it by its name alone.
    return Nvrtc(str(folder / name) if folder else name)
