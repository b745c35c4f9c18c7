"""Finding the C++ compiler and CUDA's files."""

import importlib.util
import os
import shutil
from pathlib import Path
from typing import Any

from harness.errors import MachineError

CUDA_MAJOR = 13
INSTALL_CUDA = "pip install 'relax-harness[cuda]'"


def cxx() -> str:
    for candidate in (os.environ.get("CXX"), "g++", "clang++", "c++"):
        if candidate and (path := shutil.which(candidate)):
            return path
    raise MachineError("No C++ compiler was found. Run: apt install g++ (or set CXX).")


def cuda_runtime_library() -> str:
    """Not by cuda.pathfinder, which would return the CUDA 12 that a PyTorch has loaded."""
    name, spec = f"libcudart.so.{CUDA_MAJOR}", importlib.util.find_spec("nvidia")
    folders = [Path(root, "cu13/lib") for root in (spec and spec.submodule_search_locations) or ()]
    folders.append(Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "lib64"))
    return str(next((folder / name for folder in folders if (folder / name).exists()), name))


def cuda_include_folders() -> list[str]:
    try:
        from cuda.pathfinder import find_nvidia_header_directory

        folders = [find_nvidia_header_directory(part) for part in ("cudart", "nvcc", "cccl")]
    except ImportError:
        folders = [None]
    if None in folders:
        raise MachineError(f"CUDA's headers are not installed. Run: {INSTALL_CUDA}")
    return list(dict.fromkeys(map(str, folders)))


def require_recent_driver(cuda_major: int) -> None:
    if cuda_major < CUDA_MAJOR:
        raise MachineError(
            f"The driver serves CUDA {cuda_major}, and {CUDA_MAJOR} is needed. "
            "Install NVIDIA's driver 580 or later."
        )


def load_nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise MachineError(f"NVRTC is not installed ({error}). Run: {INSTALL_CUDA}") from error
    return nvrtc


def nvrtc_version() -> str:
    _, major, minor = load_nvrtc().nvrtcVersion()
    return f"{major}.{minor}"
