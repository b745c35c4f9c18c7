"""Compiling the stand-in CUDA library, and an artifact's kernels, for the host."""

import hashlib
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from harness.errors import EmulationError, MachineError
from harness.journal import log
from harness.machine import cache_folder, cpu_features
from harness.staging import staged_file
from harness.toolchain import cuda_include_folder, cxx

_NATIVE = Path(__file__).parent / "native"
_COMMON = ("-std=c++17", "-shared", "-fPIC", "-w")
_KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\([^)]*\) )?(\w+)\(")


def _is_sanitising() -> bool:
    return os.environ.get("HARNESS_SANITIZE") == "1"


def sanitiser_environment() -> dict[str, str]:
    """What a process needs from its start, to run kernels that were built for AddressSanitizer."""
    if not _is_sanitising():
        return {}
    asks = ([cxx(), f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so"))
    libraries = [subprocess.check_output(ask, text=True).strip() for ask in asks]
    if not Path(libraries[0]).is_file():
        raise MachineError("HARNESS_SANITIZE needs g++ with its libasan.")
    return {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0:abort_on_error=1"}


def stand_in_libraries() -> tuple[Path, Path]:
    """libcudart, which holds all the code, and a libcuda that only leads to it."""
    sources = [_NATIVE / name for name in ("device.cc", "runtime_api.cc", "driver_api.cc")]
    links = ["-ldl", "-Wl,-soname,libcudart.so.13", f"-Wl,--version-script={_NATIVE}/exports.map"]
    flags = ["-O1", f"-I{cuda_include_folder()}", *sources, *links]
    runtime = _compiled("the emulator", flags)
    flags = ["-Wl,-soname,libcuda.so.1", "-Wl,--no-as-needed", runtime]
    return runtime, _compiled("the emulator", flags)


def host_kernels(source: str) -> Path:
    entries = "".join(
        f"EMULATE_KERNEL({name})\n" for name in dict.fromkeys(_KERNEL.findall(source))
    )
    flags = [
        *("-O2", "-march=native", "-fno-strict-aliasing", "-fwrapv", "-fno-gnu-unique"),
        *("-fno-semantic-interposition", "-fcf-protection=none"),
        # A GPU faults on a misaligned access. The host would let it pass.
        *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
        # Fibers change stacks behind AddressSanitizer's back, so it watches all else.
        *(("-fsanitize=address", "--param=asan-stack=0", "-O1") if _is_sanitising() else ()),
        *(f"-I{_NATIVE / 'include'}", _NATIVE / "switch.S", "-x", "c++", "-"),
    ]
    return _compiled(
        "the kernels for the emulator", flags, f"#include <cuda.h>\n{source}\n{entries}"
    )


def _compiled(what: str, flags: Sequence[object], source: str = "") -> Path:
    command = [cxx(), *_COMMON, *map(str, flags)]
    key = hashlib.sha256(repr((command, source, sorted(cpu_features()))).encode())
    for file in sorted(path for path in _NATIVE.rglob("*") if path.is_file()):
        key.update(file.read_bytes())
    library = cache_folder("emulator") / f"{key.hexdigest()[:32]}.so"
    if not library.exists():
        log.info("Compiling %s", what)
        with staged_file(library) as staging:
            result = subprocess.run(
                [*command, "-o", str(staging)], input=source, capture_output=True, text=True
            )
            if result.returncode:
                raise EmulationError(f"Cannot compile {what}:\n{result.stderr[:4000]}")
    return library
