"""The command that runs a regression matrix."""

import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from harness.cli import flags
from harness.cli.terminal import command


def matrix(
    file: Annotated[Path, Argument(metavar="FILE", help="The matrix, in TOML.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="For the results.")],
    jobs: Annotated[
        int | None, Option(help="Cells at once. Default: 1, or all with --ray.")
    ] = None,
    baseline: Annotated[
        Path | None, Option(metavar="DIR", help="Earlier results, to find regressions.")
    ] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run on a Ray cluster.")] = None,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Compile, verify and time many models, and show what broke."""
    with command(as_json, verbose) as show:
        from harness.cli.printing.matrix import summary, write_reports
        from harness.tools.matrix.run import run_matrix

        # `docker stop` and CI runners send it, and only unwinding ends the cells' processes.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        with redirect_stdout(sys.stderr):  # Ray prints its own news.
            results = run_matrix(file, output, jobs, baseline, ray)
        write_reports(results, output)
        show(results, lambda: summary(results, output))
        raise typer.Exit(0 if results["passed"] else 1)
