"""An executor that hands each call to an emulator in a process of its own.

A process can hold only one CUDA library, and a kernel that faults must not take the caller along.
"""

import os
import signal
import subprocess
import sys
import weakref
from multiprocessing.connection import Connection, Pipe
from typing import Any

import numpy as np

from harness.artifact import Artifact
from harness.emulator.channel import receive, send
from harness.emulator.host_build import sanitiser_environment
from harness.errors import EmulationError, InputError, MachineError
from harness.journal import log
from harness.runtime.feeds import require_on_host

_ERRORS = {error.exit_status: error for error in (EmulationError, InputError, MachineError)}
_SIGNALS = {
    signal.SIGILL: "a kernel that uses a misaligned address",
    signal.SIGTRAP: "a kernel that uses a misaligned address",
    signal.SIGSEGV: "a kernel that reaches outside its memory",
    signal.SIGABRT: "a fault, which is described above",
    signal.SIGFPE: "a kernel that divides an integer by zero",
}


class EmulatedExecutor:
    """`statistics` counts what the stand-in GPU has been asked to do so far."""

    def __init__(self, artifact: Artifact, specialisation: int = 0) -> None:
        log.info("Starting the emulator")
        self._specs = artifact.specialisations[specialisation].manifest.inputs
        self._channel, theirs = Pipe()
        with theirs:
            module, descriptor = "harness.emulator.child", theirs.fileno()
            arguments = map(str, (artifact.folder, specialisation, descriptor))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[descriptor],
                env=os.environ
                | sanitiser_environment()
                | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        self._stop = weakref.finalize(self, _stop, self._process, self._channel)
        self.statistics: dict[str, int] = {}
        self._exchange(None, [])

    def run(self, inputs: list[Any], wanted: list[int], on_device: bool) -> list[Any]:
        require_on_host(self._specs, inputs)
        if on_device:
            raise InputError("An emulated session has no device to leave its results on.")
        return self._exchange({"wanted": wanted}, inputs)

    def close(self) -> None:
        self._stop()

    def _exchange(self, request: dict[str, Any] | None, arrays: list[Any]) -> list[np.ndarray]:
        if not self._stop.alive:
            raise EmulationError("The emulator has stopped. Load the artifact again.")
        try:
            if request is not None:
                send(self._channel, request, arrays)
            header, results = receive(self._channel)
            if "error" in header:
                raise _ERRORS[header["exit_status"]](header["error"])
        except (EOFError, ConnectionError):
            status = self._process.wait()
            self.close()
            cause = next((cause for number, cause in _SIGNALS.items() if number == -status), None)
            message = f"caught {cause}" if cause else f"ended with status {status}"
            raise EmulationError(f"The emulator {message}.") from None
        except BaseException:
            self.close()  # An answer that is still to come would be taken for the next call's.
            raise
        self.statistics = header["statistics"]
        return results


def _stop(process: subprocess.Popen[bytes], channel: Connection) -> None:
    channel.close()
    process.kill()
    process.wait()
