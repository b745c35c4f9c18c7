"""Choosing the executors for an artifact."""

import re

from harness.artifact.store import Artifact
from harness.errors import InputError
from harness.runtime.cpu import CpuExecutor
from harness.runtime.device import Device
from harness.runtime.gpu import open_on_gpu
from harness.runtime.session import Executor
from harness.runtime.vm import Loaded


def open_executors(artifact: Artifact, threads: int | None, device: int | str) -> list[Executor]:
    """One for each specialisation."""
    manifest, loaded = artifact.manifest, Loaded()
    if not manifest.on_gpu and device in (0, "cpu"):
        return [CpuExecutor(build, threads, loaded) for build in artifact.specialisations]
    match = re.fullmatch(r"cuda|(?:cuda:)?(\d+)", str(device))
    if not manifest.on_gpu or match is None:
        raise InputError(
            f"An artifact built for {manifest.target} cannot run on the device '{device}'."
        )
    gpu = Device(int(match[1] or 0))
    return [open_on_gpu(build, gpu, loaded) for build in artifact.specialisations]
