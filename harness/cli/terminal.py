"""Results on stdout; progress, warnings and errors on stderr."""

import json
import logging
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import typer

from harness.cli.printing.text import printable
from harness.errors import HarnessError, explaining_out_of_memory
from harness.support.diagnostics import log
from harness.support.outputs import is_standard_output


class _Progress(logging.Handler):
    """On a terminal, a spinner with the current step and its age. Otherwise, a line for each."""

    def __init__(self) -> None:
        super().__init__()
        self._live: Any = None

    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage())
        if record.levelno == logging.INFO and sys.stderr.isatty():
            self._spin(message)
        else:
            self.stop()
            print(("warning: " if record.levelno > logging.INFO else "") + message, file=sys.stderr)

    def _spin(self, message: str) -> None:
        from rich import console, progress

        self.stop()
        columns = progress.SpinnerColumn(), progress.TextColumn("{task.description}", markup=False)
        self._live = progress.Progress(
            *columns,
            progress.TimeElapsedColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._live.add_task(message, total=None)
        self._live.start()

    def stop(self) -> None:
        if self._live:
            self._live.stop()
        self._live = None


Show = Callable[[dict[str, Any], Callable[[], None]], None]


@contextmanager
def command(as_json: bool, verbose: bool, files: Sequence[Path | None] = ()) -> Iterator[Show]:
    """Gives `show(data, print_for_people)`, and turns errors into messages and exit statuses.

    Where one of the `files` that the command writes is stdout, `show` prints to stderr.
    """
    stream = sys.stderr if any(file and is_standard_output(file) for file in files) else sys.stdout
    progress, level = _Progress(), log.level
    log.addHandler(progress)
    log.setLevel(logging.DEBUG if verbose else logging.INFO)

    def show(data: dict[str, Any], print_for_people: Callable[[], None]) -> None:
        progress.stop()
        with redirect_stdout(stream):
            if as_json:
                print(json.dumps(data, indent=2))
            else:
                print_for_people()

    try:
        with explaining_out_of_memory():
            yield show
    except typer.Exit:
        raise
    except Exception as error:
        progress.stop()
        if verbose:
            traceback.print_exc()
        if isinstance(error, HarnessError):
            message, status = str(error), error.exit_status
        else:
            message = (
                f"{type(error).__name__}: {error}\nThis is a bug. --verbose shows where it is."
            )
            status = 1
        print(f"error: {printable(message)}", file=sys.stderr)
        show({"error": message, "exit_status": status}, lambda: None)
        raise typer.Exit(status) from error
    finally:
        progress.stop()
        log.removeHandler(progress)
        log.setLevel(level)
