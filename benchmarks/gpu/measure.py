"""What `python PACK` does: check and time each model, its peers and each kernel, and write JSON."""

import argparse
import json
import logging
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.gpu.kernels import Kernels, compiled
from benchmarks.gpu.probes import holds, seeded_feeds
from harness.arrays import read_arrays
from harness.artifact import Artifact
from harness.emulator.device import EmulatedDevice
from harness.errors import HarnessError, MachineError
from harness.evaluate.gpu_peers import Opener, gpu_openers, try_opening
from harness.evaluate.results import Benchmark, Skipped, conclude
from harness.evaluate.runner import Runner
from harness.evaluate.timing import time_runners
from harness.machine import cpu_name
from harness.options import compute_capability
from harness.runtime.device import Device
from harness.runtime.gpu import open_on_gpu
from harness.runtime.session import Session

_SANITIZER_SECONDS = 90


def _flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("results.json"))
    parser.add_argument(
        "--emulate", action="store_true", help="Rehearse on the CPU, with no times."
    )
    parser.add_argument("--no-peers", action="store_true", help="Some build engines for minutes.")
    parser.add_argument("--sanitize", action="store_true", help="Also run compute-sanitizer.")
    parser.add_argument("--smoke", action="store_true", help="Only check the first model.")
    parser.add_argument("--seconds", type=float, default=450, help="Start nothing after this long.")
    return parser.parse_args()


def _model(
    model: dict[str, Any], folder: Path, device: Device, flags: argparse.Namespace, peers: bool
) -> dict[str, Any]:
    artifact = Artifact.open(folder / "artifact")
    manifest, result = artifact.manifest, Benchmark(cpu_name(), device.gpu.name, 1)
    feeds = seeded_feeds(manifest.inputs)

    def pytorch(name: str) -> Runner:
        from benchmarks.gpu.torch_peer import torch_runner

        weights, where = read_arrays(folder / "weights.npz"), "cpu" if flags.emulate else "cuda"
        return torch_runner(model["nodes"], weights, manifest, where, name)

    openers: dict[str, Opener] = {} if flags.smoke else {"PyTorch cuDNN": pytorch}
    for name, opener in gpu_openers((folder / "static.onnx").read_bytes, manifest).items():
        if peers:
            openers[name] = opener
        else:
            result.skipped.append(Skipped(name, "left out by --no-peers, --emulate or --seconds"))
    runners, passed = [Runner.of("harness", Session(artifact, open_on_gpu(artifact, device)))], {}
    passed["harness"] = holds(model["probes"], runners[0].run(feeds))
    for name, opener in openers.items():
        peer = try_opening(name, opener)
        if isinstance(peer, Skipped):
            result.skipped.append(peer)
        else:
            runners.append(peer)
            passed[name] = holds(model["probes"], peer.run(feeds))
    if passed["harness"] and not (flags.emulate or flags.smoke):
        result.timings = time_runners([(runner, feeds) for runner in runners], 1.5)
        conclude(result, 1)
    return {"name": model["name"], "passed": passed, **asdict(result)}


def _sanitised(folder: Path, scratch: Path) -> str:
    if not (tool := shutil.which("compute-sanitizer")):
        return "not installed"
    command = [
        tool,
        "--error-exitcode",
        "9",
        sys.executable,
        str(folder),
        "--smoke",
        "-o",
        str(scratch / "smoke.json"),
    ]
    try:
        run = subprocess.run(command, capture_output=True, text=True, timeout=_SANITIZER_SECONDS)
    except subprocess.TimeoutExpired:
        return "timed out"
    return "clean" if run.returncode == 0 else (run.stdout + run.stderr)[-4000:]


def _measure(
    folder: Path, payload: Path, flags: argparse.Namespace, results: dict[str, Any]
) -> None:
    deadline, plan = (
        time.monotonic() + flags.seconds,
        json.loads((payload / "plan.json").read_bytes()),
    )
    device = EmulatedDevice(compute_capability(plan["arch"])) if flags.emulate else Device()
    results |= {"gpu": device.gpu.name, "arch": device.gpu.arch}
    for model in plan["models"][: 1 if flags.smoke else None]:
        has_time = time.monotonic() < deadline - flags.seconds / 2
        peers = has_time and not (flags.no_peers or flags.emulate or flags.smoke)
        results["models"].append(_model(model, payload / model["name"], device, flags, peers))
    if flags.smoke:
        return
    if flags.sanitize:
        results["compute_sanitizer"] = _sanitised(folder, payload)
    if not (flags.emulate or shutil.which("nvcc")):
        raise MachineError("Kernels are compiled here to be timed alone, which needs nvcc.")
    kernels = Kernels(device, plan["starts_early"], is_timed=not flags.emulate)
    images = compiled(plan["cases"], payload, None if flags.emulate else plan["arch"])
    for done, (case, image) in enumerate(images):
        if time.monotonic() > deadline:
            results["cases_not_run"] = len(plan["cases"]) - done
            break
        results["kernels"] += kernels.measure(case, image)


def main(folder: Path) -> None:
    flags = _flags()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    results: dict[str, Any] = {"emulated": flags.emulate, "models": [], "kernels": []}
    try:
        with (
            tempfile.TemporaryDirectory() as scratch,
            tarfile.open(folder / "payload.tar.xz") as archive,
        ):
            archive.extractall(scratch, filter="data")
            _measure(folder, Path(scratch), flags, results)
    except HarnessError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    finally:
        # An hour on a GPU is scarce, so what was measured before a failure is kept.
        flags.output.write_text(json.dumps(results) + "\n")
    wrong = [
        f"{row['kind']} {row['shape']} {row['tile']}"
        for row in results["kernels"]
        if not row["passed"]
    ]
    wrong += [model["name"] for model in results["models"] if not model["passed"]["harness"]]
    for model in results["models"]:
        for ratio in model["ratios"]:
            print(f"{model['name']}: {ratio['gpu_ratio']:.2f}x the GPU time of {ratio['peer']}")
    print(f"Checked {len(results['kernels'])} kernels. Wrong: {', '.join(wrong) or 'none'}.")
    print(f"Wrote {flags.output}")
    sys.exit(bool(wrong))
