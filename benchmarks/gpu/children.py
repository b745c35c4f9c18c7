"""Running a part of the pack in a process of its own. It answers in lines of JSON."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from benchmarks.gpu.results import Row
from harness.errors import HarnessError

_SANITIZER_SECONDS, _MOST_CHARACTERS = 90, 4000


class Children:
    def __init__(self, pack: Path, payload: Path, emulate: bool, timeout: float) -> None:
        self._pack, self._payload, self._emulate, self._timeout = pack, payload, emulate, timeout

    def rows(self, part: Row) -> Iterator[Row]:
        """If the child fails, the last row says how."""
        log = self._payload / "stderr.txt"
        with log.open("wb") as errors, _started(self._command(part), errors) as child:
            assert child.stdout is not None
            ending = f"It was silent for {self._timeout:g} seconds, and was stopped."
            while select.select([child.stdout], [], [], self._timeout)[0]:
                line = child.stdout.readline()
                if line.endswith(b"\n"):
                    yield json.loads(line)
                elif (status := child.wait()) == 0:
                    return
                else:
                    how = signal.Signals(-status).name if status < 0 else f"status {status}"
                    ending = f"The process ended with {how}."
                    break
        said = log.read_text(errors="replace")[-_MOST_CHARACTERS:]
        yield {"passed": False, "failure": f"{said}{ending}"}

    def one(self, part: Row) -> Row:
        """A part's rows as one. What came before a failure is kept."""
        return {key: value for row in self.rows(part) for key, value in row.items()}

    def sanitised(self, part: Row) -> str:
        if self._emulate:
            return "not run: the emulator makes its own checks"
        if not (sanitizer := shutil.which("compute-sanitizer")):
            return "not installed"
        for tool in ("memcheck", "racecheck"):
            command = [sanitizer, "--tool", tool, "--error-exitcode", "9", *self._command(part)]
            with _started(command, subprocess.STDOUT) as child:
                try:
                    said = child.communicate(timeout=_SANITIZER_SECONDS)[0]
                except subprocess.TimeoutExpired:
                    return f"{tool} timed out"
            if child.returncode:
                lines = said.decode(errors="replace").splitlines()
                report = "\n".join(line for line in lines if not line.startswith("{"))
                return f"{tool}: {report[:_MOST_CHARACTERS]}"
        return "clean"

    def _command(self, part: Row) -> list[str]:
        (file := self._payload / "part.json").write_text(
            json.dumps(part | {"emulate": self._emulate})
        )
        return [sys.executable, str(self._pack), "--part", str(file)]


@contextmanager
def _started(command: list[str], errors: IO[Any] | int) -> Iterator[subprocess.Popen[bytes]]:
    """Unbuffered, so that `select` sees every line. Its compilers end with it."""
    with subprocess.Popen(
        command, bufsize=0, stdout=subprocess.PIPE, stderr=errors, start_new_session=True
    ) as child:
        try:
            yield child
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def serve(file: Path) -> None:
    """The child's side."""
    part = json.loads(file.read_bytes())
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries print what they like.
    if "PyTorch" not in part.get("peer", ""):
        sys.modules["torch"] = None  # type: ignore[assignment]  # tvm-ffi would spend seconds on it.
    from benchmarks.gpu.parts import run_part

    try:
        for row in run_part(file.parent, part):
            print(json.dumps(row), file=answers, flush=True)
    except Exception as error:
        reason = str(error) if isinstance(error, HarnessError) else traceback.format_exc()
        print(json.dumps({"passed": False, "failure": reason}), file=answers, flush=True)
    os._exit(0)  # After a fault, TVM aborts as it frees its memory.
