"""An executor that hands each call to an emulator in a process of its own.

TVM can use only one CUDA library in a process, and the caller may want the real one.
"""

import os
import subprocess
import sys
import weakref
from multiprocessing.connection import Connection, Pipe
from typing import Any

import numpy as np

from harness.artifact.store import Artifact
from harness.emulator.channel import receive, send
from harness.emulator.trace import Trace
from harness.errors import EmulationError, InputError, MachineError
from harness.runtime.feeds import require_on_host
from harness.support.diagnostics import log
from harness.support.machine import cache_folder

_ERRORS = {error.exit_status: error for error in (EmulationError, InputError, MachineError)}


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
                | {
                    "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                    # It is killed, so it could not remove a temporary cache of its own.
                    "XDG_CACHE_HOME": str(cache_folder("emulator").parents[1]),
                },
            )
        self._stop = weakref.finalize(self, _stop, self._process, self._channel)
        self.statistics: dict[str, int] = {}
        self._exchange(None, [])

    def run(self, inputs: list[Any], wanted: list[int], on_device: bool) -> list[Any]:
        require_on_host(self._specs, inputs)
        if on_device:
            raise InputError("An emulated session has no device to leave its results on.")
        return self._exchange({"wanted": wanted}, inputs)[1]

    def trace(self, inputs: list[Any]) -> Trace:
        """Run once, and count what each launch does. The inputs are in the manifest's order."""
        require_on_host(self._specs, inputs)
        return Trace.parse(self._exchange({"wanted": [], "trace": True}, inputs)[0]["trace"])

    def close(self) -> None:
        self._stop()

    def _exchange(
        self, request: dict[str, Any] | None, arrays: list[Any]
    ) -> tuple[dict[str, Any], list[np.ndarray]]:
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
            raise EmulationError(f"The emulator ended with status {status}.") from None
        except BaseException:
            self.close()  # An answer that is still to come would be taken for the next call's.
            raise
        self.statistics = header["statistics"]
        return header, results


def _stop(process: subprocess.Popen[bytes], channel: Connection) -> None:
    channel.close()
    process.kill()
    process.wait()
