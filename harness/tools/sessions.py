"""Opening an artifact on its device, or on the emulator."""

from dataclasses import replace

from harness.artifact.store import Artifact
from harness.runtime.loading import open_executors
from harness.runtime.session import Session
from harness.runtime.vm import require_runnable


def open_session(
    artifact: Artifact, *, threads: int | None = None, device: int | str = 0, emulate: bool = False
) -> Session:
    if not emulate or not artifact.manifest.on_gpu:
        return Session(artifact, *open_executors(artifact, threads, device))

    from harness.emulator.executor import EmulatedExecutor

    require_runnable(artifact)
    # The emulator's processes open the artifact by its path, so they get one that cannot change.
    with artifact.private_copy() as folder:
        copy = replace(artifact, folder=folder)
        executors = [EmulatedExecutor(copy, n) for n in range(len(artifact.specialisations))]
    return Session(artifact, *executors)
