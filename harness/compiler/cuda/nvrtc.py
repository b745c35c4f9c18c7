"""CUDA source to machine code, with pip's NVRTC and no GPU."""

import re
from dataclasses import dataclass
from typing import Any

from harness.errors import InputError, MachineError
from harness.toolchain import INSTALL_CUDA, cuda_include_folder


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: bytes
    log: str

    @property
    def spilled_bytes(self) -> int:
        """Registers and arrays that ptxas had to put in local memory, over all kernels."""
        return sum(map(int, re.findall(r"(\d+) bytes (?:spill stores|stack frame)", self.log)))


def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise MachineError(f"NVRTC is not installed ({error}). Run: {INSTALL_CUDA}") from error
    return nvrtc


def nvrtc_version() -> str:
    _, major, minor = _nvrtc().nvrtcVersion()
    return f"{major}.{minor}"


def require_known_arch(capability: int) -> None:
    _, known = _nvrtc().nvrtcGetSupportedArchs()
    if capability not in known:
        listed = ", ".join(f"sm_{arch}" for arch in known)
        raise InputError(f"NVRTC {nvrtc_version()} has no sm_{capability}. Choose from: {listed}.")


def compile_source(source: str, capability: int) -> Compiled:
    """Without fast math, which TVM's own NVRTC path always turns on."""
    nvrtc, include = _nvrtc(), cuda_include_folder()
    flags = [f"--gpu-architecture=sm_{capability}", "--std=c++17", "--ptxas-options=-v"]
    flags += ["--split-compile=0", f"-I{include}", f"-I{include / 'cccl'}"]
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
