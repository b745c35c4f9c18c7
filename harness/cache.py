"""Finished builds, kept by all that they depend on. Nothing here imports ONNX or TVM."""

import hashlib
import json
import os
import platform
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from harness.artifact import BUILD_RECORD, Artifact, require_replaceable, sha256
from harness.errors import HarnessError
from harness.journal import log
from harness.machine import PINNED, cache_folder, cpu_features, find_gpu, installed_version
from harness.options import BuildOptions, ModelOptions
from harness.report import BuildReport
from harness.sources import recorded_path
from harness.staging import staged_folder

_MOST_BYTES = 4 << 30
_PACKAGES = (
    *(*PINNED, "numpy", "onnx", "onnx-ir", "onnxruntime", "onnxruntime-gpu"),
    *("nvidia-cuda-nvrtc", "tensorrt", "tensorrt-rtx"),
)
_VARIABLES = ("CUDA_PATH", "CXX", "HARNESS_CROSS_CXX", "HARNESS_TENSORRT", "HARNESS_TUNING")
_REPORT, _ARTIFACT = "report.json", "artifact"


def environment() -> dict[str, Any]:
    """What a result depends on, besides the model and the options."""
    tuning = os.environ.get("HARNESS_TUNING")
    compiler = shutil.which(os.environ.get("CXX") or "g++")
    return {
        "python": platform.python_version(),
        "harness": _digest_of_files(Path(__file__).parent),
        "packages": {name: found for name in _PACKAGES if (found := installed_version(name))},
        "cpu": digest([platform.machine(), sorted(cpu_features())]),
        "gpu": (gpu := find_gpu()) and vars(gpu),
        "settings": digest(
            [
                list(map(os.environ.get, _VARIABLES)),
                tuning and _digest_of_files(Path(tuning)),
                compiler and Path(compiler).stat().st_mtime_ns,
            ]
        ),
    }


def _digest_of_files(folder: Path) -> str:
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return digest({str(path.relative_to(folder)): sha256(path) for path in files})


def digest(data: Any) -> str:
    def plain(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic):
            return str(item.dtype), item.shape, hashlib.sha256(item.tobytes()).hexdigest()
        return dict(item) if hasattr(item, "keys") else repr(item)

    return hashlib.sha256(json.dumps(data, default=plain, sort_keys=True).encode()).hexdigest()[:32]


def cached_build(
    path: Path,
    output: Path,
    settings: tuple[Sequence[ModelOptions], BuildOptions],
    build: Callable[[], BuildReport],
) -> BuildReport:
    start, options = time.perf_counter(), [*map(vars, settings[0]), vars(settings[1])]
    try:
        entry = cache_folder("builds") / digest([sha256(path), options, environment()])
    except OSError:
        return build()  # It names what cannot be read.
    if found := _usable(entry, path):
        artifact, report = found
        log.info("Copying an unchanged build from the cache")
        with staged_folder(output, require_replaceable) as folder:
            shutil.copytree(artifact.folder, folder, dirs_exist_ok=True)
            artifact.build_record["source"]["path"] = recorded_path(path)
            (folder / BUILD_RECORD).write_text(json.dumps(artifact.build_record, indent=2) + "\n")
        seconds = {"cache": round(time.perf_counter() - start, 3)}
        return replace(report, artifact=str(output), cached=True, seconds=seconds)
    report = build()
    # A cache that cannot be written only costs time.
    with suppress(HarnessError, OSError):
        if _size(output) < _MOST_BYTES / 2:
            with staged_folder(entry, lambda _: None) as folder:
                shutil.copytree(output, folder / _ARTIFACT)
                # Another build may have taken the output's place by now.
                if Artifact.open(folder / _ARTIFACT).build_record["seconds"] == report.seconds:
                    (folder / _REPORT).write_text(json.dumps(report.to_json()))
            _evict(entry.parent)
    return report


def _usable(entry: Path, model: Path) -> tuple[Artifact, BuildReport] | None:
    """A damaged entry is as good as none, as is one for other external data."""
    with suppress(HarnessError, OSError, ValueError, KeyError, TypeError):
        artifact = Artifact.open(entry / _ARTIFACT)
        report = BuildReport.from_json(json.loads((entry / _REPORT).read_bytes()))
        engines = artifact.build_record["engines"].items()
        if artifact.has_source(model) and all(sha256(artifact.folder / k) == v for k, v in engines):
            entry.touch()
            return artifact, report
    return None


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*"))


def _evict(folder: Path) -> None:
    total = 0
    for entry in sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime):
        if (total := total + _size(entry)) > _MOST_BYTES:
            shutil.rmtree(entry, ignore_errors=True)


if __name__ == "__main__":
    print(json.dumps(environment()))
