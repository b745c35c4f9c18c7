"""Choosing the executor for an artifact."""

import re

from harness.artifact import Artifact
from harness.errors import InputError
from harness.runtime.cpu import CpuExecutor
from harness.runtime.device import Device
from harness.runtime.gpu import open_on_gpu
from harness.runtime.session import Executor


def open_executor(artifact: Artifact, threads: int | None, device: int | str) -> Executor:
    target = artifact.manifest.target
    if target == "cpu" and device in (0, "cpu"):
        return CpuExecutor(artifact, threads)
    match = re.fullmatch(r"cuda|(?:cuda:)?(\d+)", str(device))
    if target == "cpu" or match is None:
        raise InputError(f"An artifact built for {target} cannot run on the device '{device}'.")
    return open_on_gpu(artifact, Device(int(match[1] or 0)))
