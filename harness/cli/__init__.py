"""The command line: parsing and printing alone. Commands import their work when they run."""

import sys
from typing import Annotated

import typer

from harness.cli import artifacts, insight, machine, matrix, models
from harness.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (
    models.compile,
    artifacts.run,
    artifacts.verify,
    artifacts.bench,
    models.simplify,
    insight.profile,
    insight.predict,
    insight.debug,
    artifacts.bundle,
    matrix.matrix,
    machine.doctor,
):
    app.command()(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Compile ONNX models for TensorRT, CUDA and the CPU, and verify them."""


def main() -> None:
    # tvm-ffi imports PyTorch wherever it is installed, at a cost of seconds. No command uses it.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    app(prog_name="harness")
