"""Compiling the stand-in CUDA library, once for each machine."""

import fcntl
import hashlib
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.errors import MachineError
from harness.journal import log
from harness.machine import cache_folder, cpu_features, package_folder
from harness.toolchain import CUDA_MAJOR, cuda_include_folder, cxx

DRIVER, RUNTIME = "libcuda.so.1", f"libcudart.so.{CUDA_MAJOR}"
_NATIVE = Path(__file__).parent / "native"
_NO_SOURCE = ("-x", "c++", os.devnull)
_FLAGS = (
    *("-std=c++17", "-fPIC", "-w", "-O1", "-ftree-vectorize", "-march=native"),
    *("-fvisibility-inlines-hidden", "-fno-semantic-interposition"),
    # Each float operation rounds as its PTX says, and has no other effect.
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
)


def tvm_cuda_library() -> Path:
    return package_folder("tvm") / "lib" / "libtvm_runtime_cuda.so"


def stand_in_folder() -> Path:
    """Holds DRIVER, with all the code, and an empty RUNTIME for the loader to find.

    DRIVER depends on TVM's CUDA library, so that loading it decides what TVM's calls bind to.
    """
    compiler = [cxx(), *_FLAGS, f"-I{cuda_include_folder()}"]
    key = hashlib.sha256(repr((compiler, tvm_cuda_library(), sorted(cpu_features()))).encode())
    for file in [Path(__file__), *sorted(path for path in _NATIVE.rglob("*") if path.is_file())]:
        key.update(file.read_bytes())
    cache = cache_folder("emulator")
    folder = cache / key.hexdigest()[:32]
    if not folder.exists():
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Processes that start together share one build.
            if not folder.exists():
                _build(compiler, folder)
    return folder


def _build(compiler: list[str], folder: Path) -> None:
    log.info("Compiling the emulator")
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        # Each folder is one translation unit: parsing the standard headers is half of the work.
        def compiled(part: Path) -> Path:
            result = Path(scratch, f"{part.name}.o")
            sources = [word for file in sorted(part.glob("*.cc")) for word in ("-include", file)]
            _run(*compiler, *sources, "-c", *_NO_SOURCE, "-o", result)
            return result

        with ThreadPoolExecutor() as pool:
            objects = list(pool.map(compiled, [_NATIVE, _NATIVE / "ptx"]))
        (built := Path(scratch, "built")).mkdir()
        link = [*compiler, "-shared", f"-Wl,--version-script={_NATIVE / 'exports.map'}"]
        _run(*link, *_NO_SOURCE, f"-Wl,-soname,{RUNTIME}", "-o", built / RUNTIME)
        tvm = tvm_cuda_library()
        needs = ["-Wl,--no-as-needed", tvm, "-Xlinker", f"-rpath={tvm.parent}"]
        _run(*link, *objects, *needs, f"-Wl,-soname,{DRIVER}", "-o", built / DRIVER)
        built.rename(folder)


def _run(*command: object) -> None:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        raise MachineError(f"Cannot compile the emulator:\n{result.stderr[:4000]}")
