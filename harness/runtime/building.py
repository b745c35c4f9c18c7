"""Finding the native runtime's library: the one that came with the package, or one built here."""

import hashlib
import platform
from pathlib import Path

from harness.support.compiling import as_one_unit, built_once, run_compiler
from harness.support.diagnostics import log
from harness.support.machine import PINNED, package_folder, require_pinned_tvm
from harness.support.staging import staged_file
from harness.support.toolchain import cxx

SOURCES = Path(__file__).resolve().parent / "native"
# Each face adds its own files to these.
CORE = sorted(file for file in SOURCES.glob("*.cc") if not file.stem.endswith(("_api", "tensorrt")))
TVM_LIBRARIES = {"tvm_ffi": "lib/libtvm_ffi.so", "tvm": "lib/libtvm_runtime.so"}
_PACKAGED = SOURCES.with_name("lib")


def include_folders() -> list[Path]:
    tvm, ffi = package_folder("tvm"), package_folder("tvm_ffi")
    return [ffi / "include", ffi / "3rdparty/dlpack/include", tvm / "include"]


def python_library() -> Path:
    name = _library_name()
    if (_PACKAGED / name).exists():
        return _PACKAGED / name
    return built_once("runtime", Path(name).stem, lambda folder: _compile(folder / name)) / name


def build_into_package() -> Path:
    """For installers. It replaces a library that was built from other sources."""
    library = _PACKAGED / _library_name()
    if not library.exists():
        with staged_file(library) as staging:
            _compile(staging)
    for stale in set(_PACKAGED.glob("*.so")) - {library}:
        stale.unlink(missing_ok=True)
    return library


def _library_name() -> str:
    """It changes with the sources, so a stale library is never loaded."""
    key = hashlib.sha256(repr((PINNED, platform.machine())).encode())
    for file in (Path(__file__), *sorted(SOURCES.iterdir())):
        key.update(file.read_bytes())
    return f"harness-{key.hexdigest()[:16]}.so"


def _compile(output: Path) -> None:
    require_pinned_tvm()
    log.info("Compiling the runtime")
    run_compiler(
        "the runtime",
        *(cxx(), "-std=c++17", "-O2", "-fPIC", "-shared", "-pthread", "-fvisibility=hidden"),
        *(f"-I{folder}" for folder in include_folders()),
        f'-DHARNESS_TVM_VERSION="{PINNED["apache-tvm"]}"',
        *as_one_unit([*CORE, SOURCES / "python_api.cc"]),
        *(package_folder(package) / file for package, file in TVM_LIBRARIES.items()),
        *("-ldl", "-o", output),
    )


if __name__ == "__main__":
    build_into_package()
