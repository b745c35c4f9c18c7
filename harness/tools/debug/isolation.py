"""Running a trial in a process of its own, since a faulty kernel may crash it."""

import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from harness.errors import MachineError, explaining_out_of_memory
from harness.support.diagnostics import log
from harness.support.machine import find_gpu

Result = TypeVar("Result")


class TrialError(Exception):
    """`kind` is the name of the error that the trial raised, or of the signal that ended it."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail = kind, detail


def isolated(work: Callable[[], Result], uses_cuda: bool) -> Result:
    """`work` and its result must be picklable.

    CUDA does not work in the fork of a process that has initialised it, as this one may have. So
    work for a GPU is forked from a server, which has imported the compiler and done nothing else.
    """
    context: Any = multiprocessing.get_context("forkserver" if uses_cuda and find_gpu() else "fork")
    multiprocessing.set_forkserver_preload(["harness.tools.debug.preload"])
    ours, theirs = context.Pipe(duplex=False)
    with ours:
        with theirs:
            (process := context.Process(target=_report, args=(work, theirs))).start()
        try:
            outcome = ours.recv()
        except EOFError:
            process.join()
            if (status := process.exitcode) >= 0:
                raise RuntimeError("A trial failed; its traceback is above.") from None
            name = signal.Signals(-status).name
            raise TrialError(name, f"the process ended with {name}") from None
        process.join()
    if isinstance(outcome, TrialError | MachineError):
        raise outcome
    return outcome


def _report(work: Callable[[], object], channel: Connection) -> None:
    log.disabled = True
    try:
        with explaining_out_of_memory():
            outcome = work()
    except MachineError as error:
        outcome = MachineError(str(error))
    except Exception as error:
        outcome = TrialError(type(error).__name__, str(error))
    channel.send(outcome)
