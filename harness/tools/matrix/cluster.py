"""Running cells on a Ray cluster. Files travel through its object store."""

import os
import socket
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.errors import MachineError
from harness.support.options import TARGETS
from harness.tools.matrix.cell import Job, run_cell
from harness.tools.matrix.results import Cell

_RETRIES, _PATIENCE_SECONDS = 3, 10


def run_on_ray(jobs: Sequence[Job], address: str, most: int | None) -> Iterator[tuple[Cell, str]]:
    """A cell whose worker is lost runs again elsewhere. Workers need harness installed."""
    try:
        import ray
    except ImportError as error:
        raise MachineError("--ray needs Ray. Run: pip install 'relax-harness[ray]'") from error
    try:
        host, _, port = address.rpartition("/")[2].rpartition(":")
        if port.isdecimal():  # Ray itself would go on trying for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), _PATIENCE_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level="ERROR")
    except (OSError, OverflowError, ValueError, RuntimeError) as error:
        raise MachineError(f"Cannot reach a Ray cluster at {address}: {error}") from error
    try:
        has_gpus, task = ray.cluster_resources().get("GPU", 0) >= 1, ray.remote(_with_files)
        paths = {path for job in jobs for path in (*job.files, job.inputs) if path}
        stored = {path: ray.put(path.read_bytes()) for path in paths}
        waiting, running = list(jobs), dict[Any, Job]()
        while waiting or running:
            while waiting and len(running) < (most or len(jobs)):
                job = waiting.pop(0)
                gpus = int(has_gpus and TARGETS[job.cell.target].on_gpu)
                contents = (stored[path] for path in (*job.files, job.inputs) if path)
                running[
                    task.options(num_gpus=gpus, max_retries=_RETRIES).remote(job, *contents)
                ] = job
            (done,), _ = ray.wait(list(running))
            job = running.pop(done)
            try:
                yield ray.get(done)
            except ray.exceptions.RayError as error:
                yield (
                    replace(job.cell, stage="ray", error=str(error).strip().splitlines()[-1]),
                    str(error),
                )
    finally:
        ray.shutdown()


def _with_files(job: Job, *contents: bytes) -> tuple[Cell, str]:
    with tempfile.TemporaryDirectory(prefix="harness-") as folder:
        home, inputs = job.files[0].parent, Path(folder, "inputs.npz")
        files = [Path(folder, "model", os.path.relpath(path, home)) for path in job.files]
        for path, content in zip((*files, inputs), contents, strict=False):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return run_cell(replace(job, files=files, inputs=job.inputs and inputs), job)
