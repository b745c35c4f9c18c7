"""python -m benchmarks.cpu [MODEL...]: CPU builds beside ONNX Runtime and OpenVINO.

A model is a file with static shapes, `MiniLM`, or one of `python -m models`. Each build is verified
first. Runners take turns, and a figure is our median latency over the peer's.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import harness
from harness.artifact.store import Artifact

_MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
_DEFAULT = ("yolo11n-seg", "MiniLM", "resnet50", "mobilenet", "mobilenet-odd")
_PEERS = ("ONNX Runtime CPU", "OpenVINO CPU")


def compiled(model: str, folder: Path, arch: str | None = None) -> Any:
    import onnx

    from models.catalogue import BUILDERS

    shapes = {"input_ids": (1, 128)} if model == "MiniLM" else {}
    source: Any = _MINILM if model == "MiniLM" else model
    if model in BUILDERS:
        onnx.save(BUILDERS[model](), source := folder / "model.onnx")
    return harness.compile(source, "cpu", folder / "built", shapes=shapes, arch=arch, cache=False)


def _peak_megabytes(artifact: str, is_ours: bool) -> float:
    """Of a process that only loads the model and runs it."""
    opened = Artifact.open(artifact)
    feeds = {spec.name: np.zeros(spec.shape, spec.dtype) for spec in opened.manifest.inputs}
    if is_ours:
        session = harness.load(artifact)
    else:
        import onnxruntime

        session = onnxruntime.InferenceSession(opened.build_record["source"]["path"])
    for _ in range(3):
        session.run(None, feeds)
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def _row(model: str, seconds: float, threads: list[int], arch: str | None) -> list[str]:
    from harness.tools.bench.run import bench

    with tempfile.TemporaryDirectory() as folder:
        report, cells = compiled(model, Path(folder), arch), [Path(model).stem]
        for count in threads:
            result = bench([report.artifact], count, seconds)
            ratios = {ratio.peer: f"{ratio.ratio:.2f}x" for ratio in result.ratios}
            cells += [
                f"{result.timings[0].latency.median:.1f}",
                *(ratios.get(p, "-") for p in _PEERS),
            ]
        with ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
        ) as pool:
            ours, theirs = pool.map(_peak_megabytes, [report.artifact] * 2, (True, False))
    return [*cells, f"{ours:.0f} / {theirs:.0f}", f"{sum(report.seconds.values()):.0f}"]


def main(
    models: Annotated[list[str] | None, typer.Argument()] = None,
    seconds: float = 4.0,
    threads: str = "1,2",
    arch: str | None = None,
) -> None:
    counts = list(map(int, threads.split(",")))
    each = (
        cell for n in counts for cell in (f"ms, {n} thread{'s' * (n > 1)}", "/ ORT", "/ OpenVINO")
    )
    header = ["Model", *each, "Peak MB, ours / ORT", "Seconds to compile"]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for model in models or _DEFAULT:
        print(f"| {' | '.join(_row(model, seconds, counts, arch))} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
