"""Finding the C++ compiler and CUDA's files."""

import os
import shutil

from harness.errors import MachineError

CUDA_VERSIONS = (12, 13)
INSTALL_CUDA = "pip install 'relax-harness[cuda]'"


def cxx() -> str:
    for candidate in (os.environ.get("CXX"), "g++", "clang++", "c++"):
        if candidate and (path := shutil.which(candidate)):
            return path
    raise MachineError("No C++ compiler was found. Run: apt install g++ (or set CXX).")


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
    if cuda_major < CUDA_VERSIONS[0]:
        raise MachineError(
            f"The driver serves CUDA {cuda_major}, and {CUDA_VERSIONS[0]} or later is needed. "
            "Install NVIDIA's driver 525 or later."
        )
