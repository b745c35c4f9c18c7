"""Compiling the stand-in CUDA driver, once for each machine."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.support.compiling import as_one_unit, built_once, run_compiler
from harness.support.diagnostics import log
from harness.support.machine import cpu_features
from harness.support.toolchain import cuda_include_folders, cxx

DRIVER = "libcuda.so.1"
_NATIVE = Path(__file__).parent / "native"
_FLAGS = (
    *("-std=c++17", "-fPIC", "-w", "-O1", "-ftree-vectorize", "-march=native"),
    *("-fvisibility-inlines-hidden", "-fno-semantic-interposition"),
    # Each float operation rounds as its PTX says, and has no other effect.
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
)


def stand_in_driver() -> Path:
    key = hashlib.sha256(repr((cxx(), sorted(cpu_features()))).encode())
    for file in [Path(__file__), *sorted(path for path in _NATIVE.rglob("*") if path.is_file())]:
        key.update(file.read_bytes())
    return built_once("emulator", key.hexdigest()[:32], _build) / DRIVER


def _build(folder: Path) -> None:
    log.info("Compiling the emulator")
    compiler = ["the emulator", cxx(), *_FLAGS, *(f"-I{path}" for path in cuda_include_folders())]

    def compile_part(part: Path) -> Path:
        unit, output = as_one_unit(sorted(part.glob("*.cc"))), folder / f"{part.name}.o"
        run_compiler(*compiler, *unit, "-c", "-o", output)
        return output

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_part, [_NATIVE, _NATIVE / "ptx"]))
    # It has no soname, so it never passes for the real driver. It binds to its own functions even
    # where the real one is loaded.
    run_compiler(*compiler, "-shared", "-Wl,-Bsymbolic", *objects, "-o", folder / DRIVER)
