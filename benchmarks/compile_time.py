"""python -m benchmarks.compile_time MODEL: a trt build against TensorRT alone, from cold starts."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import typer

_TENSORRT_ALONE = Path(__file__).with_name("tensorrt_alone.py")


def _seconds(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def main(model: Path, rounds: int = 5) -> None:
    with tempfile.TemporaryDirectory() as folder:
        ours = ["-m", "harness", "compile", model, "--target", "trt", "-o", Path(folder, "out")]
        ours.append("--no-cache")
        commands: dict[str, Sequence[object]] = {
            "TensorRT alone": [_TENSORRT_ALONE, model],
            "harness fp32": ours,
            "harness fp16": [*ours, "--precision", "fp16"],
        }
        times = [[_seconds(*command) for command in commands.values()] for _ in range(rounds)]
    medians = [statistics.median(column) for column in zip(*times, strict=True)]
    for name, median in zip(commands, medians, strict=True):
        print(f"{name:16}{median:6.1f} s{median / medians[0]:6.1f}x")


if __name__ == "__main__":
    typer.run(main)
