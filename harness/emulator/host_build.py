"""Compiling the stand-in CUDA library, once for each machine."""

import fcntl
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.errors import MachineError
from harness.support.diagnostics import log
from harness.support.machine import cache_folder, cpu_features, package_folder
from harness.support.toolchain import CUDA_MAJOR, cuda_include_folders, cxx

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
    key = hashlib.sha256(repr((cxx(), sorted(cpu_features()))).encode())
    for file in [Path(__file__), *sorted(path for path in _NATIVE.rglob("*") if path.is_file())]:
        key.update(file.read_bytes())
    # Compiling is slow, so installations share the objects. Only the link names their TVM.
    objects = _built_once(key.hexdigest(), _compile)
    key.update(bytes(tvm_cuda_library()))
    return _built_once(key.hexdigest(), lambda folder: _link(objects, folder))


def _built_once(key: str, build: Callable[[Path], None]) -> Path:
    cache = cache_folder("emulator")
    folder = cache / key[:32]
    if not folder.exists():
        with (cache / "lock").open("w") as lock, tempfile.TemporaryDirectory(dir=cache) as scratch:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Processes that start together share one build.
            if not folder.exists():
                (built := Path(scratch, "built")).mkdir()
                build(built)
                built.rename(folder)
    return folder


def _compile(folder: Path) -> None:
    log.info("Compiling the emulator")

    # Each folder is one translation unit: parsing the standard headers is half of the work.
    def compile_part(part: Path) -> None:
        sources = [word for file in sorted(part.glob("*.cc")) for word in ("-include", file)]
        compiler = [cxx(), *_FLAGS, *(f"-I{path}" for path in cuda_include_folders())]
        _run(*compiler, *sources, "-c", *_NO_SOURCE, "-o", folder / f"{part.name}.o")

    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_part, [_NATIVE, _NATIVE / "ptx"]))


def _link(objects: Path, folder: Path) -> None:
    link = [cxx(), *_FLAGS, "-shared", f"-Wl,--version-script={_NATIVE / 'exports.map'}"]
    _run(*link, *_NO_SOURCE, f"-Wl,-soname,{RUNTIME}", "-o", folder / RUNTIME)
    tvm = tvm_cuda_library()
    needs = ["-Wl,--no-as-needed", tvm, "-Xlinker", f"-rpath={tvm.parent}"]
    _run(*link, *sorted(objects.iterdir()), *needs, f"-Wl,-soname,{DRIVER}", "-o", folder / DRIVER)


def _run(*command: object) -> None:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        raise MachineError(f"Cannot compile the emulator:\n{result.stderr[:4000]}")
