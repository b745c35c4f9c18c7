"""Finding the C++ compiler and CUDA's files."""

import importlib.util
import os
import shutil
from pathlib import Path

from harness.errors import MachineError

CUDA_MAJOR = 13
INSTALL_CUDA = "pip install 'relax-harness[cuda]'"


def cxx() -> str:
    for candidate in (os.environ.get("CXX"), "g++", "clang++", "c++"):
        if candidate and (path := shutil.which(candidate)):
            return path
    raise MachineError("No C++ compiler was found. Run: apt install g++ (or set CXX).")


def cuda_file(relative: str) -> Path | None:
    """A file of CUDA 13, such as `include/cuda.h`: from pip's packages, or else from a toolkit."""
    spec = importlib.util.find_spec("nvidia")
    roots = [Path(folder, "cu13") for folder in (spec and spec.submodule_search_locations) or ()]
    roots.append(Path(os.environ.get("CUDA_PATH", "/usr/local/cuda")))
    for root in roots:
        for path in (root / relative, root / relative.replace("lib/", "lib64/")):
            if path.exists():
                return path
    return None


def cuda_include_folder() -> Path:
    header = cuda_file("include/cuda_fp16.h")
    if header is None:
        raise MachineError(f"CUDA's headers are not installed. Run: {INSTALL_CUDA}")
    return header.parent


def require_recent_driver(cuda_major: int) -> None:
    if cuda_major < CUDA_MAJOR:
        raise MachineError(
            f"The driver serves CUDA {cuda_major}, and {CUDA_MAJOR} is needed. "
            "Install NVIDIA's driver 580 or later."
        )
