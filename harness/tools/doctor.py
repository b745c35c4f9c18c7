"""What is installed, what that allows, and the command that fixes each problem."""

import platform
from collections.abc import Callable
from dataclasses import dataclass

from harness.backends.tensorrt.library import find_tensorrt, require_listed
from harness.errors import MachineError
from harness.support import toolchain
from harness.support.machine import (
    PINNED,
    SWAP_ONNXRUNTIME,
    cpu_name,
    find_gpu,
    installed_version,
    physical_cores,
    require_pinned_tvm,
)
from harness.support.nvrtc import load_nvrtc


@dataclass(frozen=True)
class Part:
    """`detail` is what was found or, if the part is not `ok`, how to fix it."""

    name: str
    ok: bool
    detail: str


@dataclass(frozen=True)
class Ability:
    """`emulate` is None where it does not apply."""

    target: str
    build: bool
    run: bool
    emulate: bool | None


@dataclass(frozen=True)
class Diagnosis:
    parts: list[Part]
    targets: list[Ability]


def diagnose() -> Diagnosis:
    probes: dict[str, Callable[[], str]] = {
        "Python": platform.python_version,
        "CPU": lambda: f"{cpu_name()}, {physical_cores()} cores",
        "TVM": _tvm,
        "C++ compiler": toolchain.cxx,
        "ONNX Runtime": _onnxruntime,
        "CUDA": _cuda,
        "TensorRT": lambda: str(find_tensorrt()),
        "GPU": _gpu,
    }
    if find_gpu():
        probes["TensorRT on this GPU"] = _tensorrt_on_gpu
        probes["GPU peers"] = _gpu_peers
    parts = [_probed(name, probe) for name, probe in probes.items()]

    def has(*names: str) -> bool:
        return all(part.ok for part in parts if part.name in names)

    base = "TVM", "C++ compiler", "ONNX Runtime"
    cuda, on_gpu = has(*base, "CUDA"), has("TVM", "GPU")
    targets = [
        Ability("trt", cuda and has("TensorRT"), on_gpu and has("TensorRT on this GPU"), cuda),
        Ability("cuda", cuda, on_gpu, cuda),
        Ability("cpu", has(*base), has("TVM"), None),
    ]
    return Diagnosis(parts, targets)


def _probed(name: str, probe: Callable[[], str]) -> Part:
    try:
        return Part(name, True, probe())
    except MachineError as error:
        return Part(name, False, str(error))


def _tvm() -> str:
    require_pinned_tvm()
    return ", ".join(f"{name} {version}" for name, version in PINNED.items())


def _onnxruntime() -> str:
    versions = {name: installed_version(name) for name in ("onnxruntime", "onnxruntime-gpu")}
    found = [f"{name} {version}" for name, version in versions.items() if version]
    if not found:
        raise MachineError("It is not installed. Run: pip install onnxruntime")
    if found[1:]:
        raise MachineError(
            f"{' and '.join(found)} clash: each overwrites the other's files. "
            f"Run: {SWAP_ONNXRUNTIME}"
        )
    return found[0]


def _tensorrt_on_gpu() -> str:
    require_listed(tensorrt := find_tensorrt(), find_gpu())
    return str(tensorrt)


def _gpu_peers() -> str:
    if not installed_version("onnxruntime-gpu"):
        raise MachineError(f"`bench` can run ONNX Runtime on the CPU only. Run: {SWAP_ONNXRUNTIME}")
    return "onnxruntime-gpu"


def _cuda() -> str:
    toolchain.cuda_include_folders()
    return f"NVRTC {load_nvrtc().version}, with headers"


def _gpu() -> str:
    gpu = find_gpu()
    if gpu is None:
        raise MachineError("None was found. GPU builds can still be checked, with --emulate.")
    toolchain.require_recent_driver(gpu.driver_cuda_major)
    return f"{gpu.name} ({gpu.arch}), driver for CUDA {gpu.driver_cuda_major}"
