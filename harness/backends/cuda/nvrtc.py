"""CUDA source to machine code, with pip's NVRTC and no GPU."""

import re
from dataclasses import dataclass
from pathlib import Path

from harness.errors import InputError
from harness.support.toolchain import cuda_include_folders, load_nvrtc, nvrtc_version

KERNELS = Path(__file__).parent / "kernels"


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: bytes
    log: str

    @property
    def spilled_bytes(self) -> int:
        """Registers and arrays that ptxas had to put in local memory, over all kernels."""
        return sum(map(int, re.findall(r"(\d+) bytes (?:spill stores|stack frame)", self.log)))


def require_known_arch(capability: int) -> None:
    _, known = load_nvrtc().nvrtcGetSupportedArchs()
    if capability not in known:
        listed = ", ".join(f"sm_{arch}" for arch in known)
        raise InputError(f"NVRTC {nvrtc_version()} has no sm_{capability}. Choose from: {listed}.")


def compile_source(source: str, capability: int) -> Compiled:
    """Without fast math, which TVM's own NVRTC path always turns on."""
    nvrtc = load_nvrtc()
    flags = [f"--gpu-architecture=sm_{capability}", "--std=c++17", "--ptxas-options=-v"]
    flags += ["--split-compile=0", *(f"-I{path}" for path in (KERNELS, *cuda_include_folders()))]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])

    def fetch(kind: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{kind}Size")(program)
        content = bytearray(size)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, content)
        return bytes(content)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC rejects the generated kernels:\n{log}")
        return Compiled(fetch("CUBIN"), fetch("PTX").rstrip(b"\0"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
