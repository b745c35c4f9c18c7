"""python -m benchmarks.runtime [MODEL]: what the runtime itself costs, beside ONNX Runtime.

MODEL, by default the seeded yolo11n-seg, is timed from C and from Python. Runners take turns, and a
ratio is the median over the rounds.
"""

import json
import multiprocessing
import subprocess
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import onnx
import onnxruntime
import psutil
import typer

import harness
from benchmarks.cpu import compiled
from harness.artifact.store import Artifact
from harness.tools.bundle.write import write_bundle
from models.network import Network


def _sessions(artifact: str) -> list[Callable[[], Any]]:
    """Openers of ours and of ONNX Runtime's, with one thread each."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    source = Artifact.open(artifact).build_record["source"]["path"]
    return [
        partial(harness.load, artifact, threads=1),
        partial(onnxruntime.InferenceSession, source, options),
    ]


def _feeds(artifact: str) -> dict[str, np.ndarray]:
    return {x.name: np.ones(x.shape, x.dtype) for x in Artifact.open(artifact).manifest.inputs}


def _seconds(session: Any, feeds: Any, calls: int, callers: int = 1) -> float:
    def call(count: int) -> None:
        for _ in range(count):
            session.run(None, feeds)

    with ThreadPoolExecutor(callers) as pool:
        start = time.perf_counter()
        list(pool.map(call, [calls // callers] * callers))
        return (time.perf_counter() - start) / calls


def _ratio(first: Callable[[], float], second: Callable[[], float], rounds: int) -> float:
    return float(np.median([first() / second() for _ in range(rounds)]))


def _tiny_call(folder: Path, rounds: int) -> str:
    net = Network()
    x = net.input("x", net.random.random((16, 8), np.float32))
    y = net.op("MatMul", x, net.random.random((8, 8), np.float32))
    onnx.save(net.model({"y": y}), folder / "tiny.onnx")
    artifact = str(harness.compile(folder / "tiny.onnx", "cpu", folder / "tiny").artifact)
    ours, theirs = (partial(_seconds, s(), _feeds(artifact), 20_000) for s in _sessions(artifact))
    return f"{_ratio(ours, theirs, rounds):.2f}x ({1e6 * ours():.1f} us) | 1"


def _two_callers(artifact: str, rounds: int) -> str:
    timers = (partial(_seconds, s(), _feeds(artifact), 20) for s in _sessions(artifact))
    return " | ".join(f"{_ratio(partial(timer, 2), timer, rounds):.2f}x" for timer in timers)


def _further_megabytes(artifact: str, which: int) -> str:
    sessions, sizes = [], []
    for _ in range(5):
        sessions.append(_sessions(artifact)[which]())
        sessions[-1].run(None, _feeds(artifact))
        sizes.append(psutil.Process().memory_info().rss)
    return f"{(sizes[-1] - sizes[0]) / 4e6:.1f} MB"


def _c_over_python(model: str, folder: Path, rounds: int) -> str:
    artifact, bundle, build = compiled(model, folder).artifact, folder / "c", folder / "cmake"
    write_bundle(artifact, bundle, None, [], None, "c")
    for arguments in (["-S", bundle, "-B", build], ["--build", build, "-j"]):
        subprocess.run(["cmake", *map(str, arguments)], check=True, capture_output=True)
    names = _feeds(artifact)
    feeds = {name: np.load(bundle / f"sample/input-{n}.npy") for n, name in enumerate(names)}

    def from_c() -> float:
        flags = "--bench", "--threads=1", "--duration=1", "--json"
        printed = subprocess.check_output([build / "harness-run", bundle / "artifact", *flags])
        return float(json.loads(printed)["median_ms"]) / 1e3

    def from_python() -> float:
        with harness.load(artifact, threads=1) as session:
            times = timeit.repeat(lambda: session.run(None, feeds), number=1, repeat=20)
        return float(np.median(times))

    return f"{_ratio(from_c, from_python, rounds):.3f}x | -"


def main(model: Annotated[str, typer.Argument()] = "yolo11n-seg", rounds: int = 9) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        print("| Figure | harness | ONNX Runtime |\n|---|---|---|")
        print(f"| A call of a 16x8 matmul | {_tiny_call(folder, rounds)} |", flush=True)
        encoder = compiled("MiniLM", folder / "encoder").artifact
        print(f"| MiniLM: two callers over one | {_two_callers(encoder, rounds)} |", flush=True)
        spawning = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as pool:
            sizes = " | ".join(pool.map(_further_megabytes, [encoder] * 2, range(2)))
        print(f"| MiniLM: each further session | {sizes} |", flush=True)
        print(f"| {Path(model).stem}: C over Python | {_c_over_python(model, folder, rounds)} |")


if __name__ == "__main__":
    typer.run(main)
