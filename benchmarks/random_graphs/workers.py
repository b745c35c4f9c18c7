"""Long-lived worker processes, each replaced when it crashes or hangs."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

# LLVM and TVM keep some memory from every build.
_TASKS_PER_WORKER = 300

Record = dict[str, Any]


def _serve(work: Callable[[int], Record], channel: Connection) -> None:
    os.setpgid(0, 0)  # So that its compilers and its emulator can be stopped with it.
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            channel.send(work(channel.recv()))


class _Worker:
    def __init__(self, work: Callable[[int], Record]) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self.channel, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(work, theirs))
        self.process.start()
        theirs.close()
        self.task, self.started, self.served = 0, 0.0, 0

    def begin(self, task: int) -> None:
        self.task, self.started, self.served = task, time.monotonic(), self.served + 1
        self.channel.send(task)

    def outcome(self, timeout: float) -> Record | None:
        """None while it is still at work."""
        if self.channel.poll():
            try:
                return self.channel.recv()
            except (EOFError, ConnectionError):
                self.process.join()
                detail = f"The worker ended with status {self.process.exitcode}."
                return {"status": "crash", "detail": detail}
        if time.monotonic() - self.started > timeout:
            return {"status": "hang", "detail": f"No result within {timeout:g} s."}
        return None

    def stop(self) -> None:
        assert self.process.pid is not None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        self.channel.close()


def run_in_workers(
    work: Callable[[int], Record], tasks: Iterable[int], jobs: int, timeout: float
) -> Iterator[tuple[int, Record]]:
    """Yields each task with its record, as they finish."""
    waiting, idle, busy = list(tasks)[::-1], list[_Worker](), list[_Worker]()
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                busy.append(idle.pop() if idle else _Worker(work))
                busy[-1].begin(waiting.pop())
            wait([worker.channel for worker in busy], timeout=1)
            for worker in list(busy):
                if record := worker.outcome(timeout):
                    busy.remove(worker)
                    # A failed launch leaves a CUDA context unusable.
                    if record["status"] in ("pass", "wrong") and worker.served < _TASKS_PER_WORKER:
                        idle.append(worker)
                    else:
                        worker.stop()
                    yield worker.task, record
    finally:
        for worker in (*idle, *busy):
            worker.stop()
