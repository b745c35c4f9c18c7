"""Running a command within a time and a memory limit."""

import fcntl
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

import psutil

from harness.support.machine import cache_folder

_POLL_SECONDS = 0.1
stopping = threading.Event()


@dataclass
class Budget:
    """`seconds` shrinks as commands use it."""

    seconds: float
    memory_bytes: float


def run_within(
    command: Sequence[str], budget: Budget, variables: Mapping[str, str], log: IO[str]
) -> tuple[str, str | None]:
    """Its output, and what went wrong. No process that it starts is left behind."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=log,
                env=variables,
                start_new_session=True,
            )
        except OSError as error:
            return "", f"cannot start {command[0]}: {error.strerror}"
        start = time.monotonic()
        try:
            fault = _watch(process, start + budget.seconds, budget.memory_bytes)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        budget.seconds -= time.monotonic() - start
        output.seek(0)
        return output.read(), fault


def _watch(process: subprocess.Popen[bytes], deadline: float, memory_bytes: float) -> str | None:
    """Resident memory is polled, since CUDA reserves far more addresses than any limit allows."""
    while (status := process.poll()) is None:
        if stopping.wait(_POLL_SECONDS):
            raise KeyboardInterrupt
        if time.monotonic() > deadline:
            return "it ran past the time limit"
        with suppress(psutil.Error):
            family = [root := psutil.Process(process.pid), *root.children(recursive=True)]
            if sum(member.memory_info().rss for member in family) > memory_bytes:
                return "it ran past the memory limit"
    if status < 0:
        return f"it crashed with {signal.Signals(-status).name}"
    return f"it ended with status {status}" if status else None


@contextmanager
def sharing_the_machine(alone: bool) -> Iterator[None]:
    """Builds run side by side, and a benchmark runs with no other cell's work beside it."""
    with (cache_folder("matrix") / "machine.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield
