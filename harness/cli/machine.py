"""Commands about this machine."""

from dataclasses import asdict

from harness.cli import flags
from harness.cli.printing import reports
from harness.cli.terminal import command


def doctor(as_json: flags.Json = False, verbose: flags.Verbose = False) -> None:
    """Say what can be built and run here, and how to install what is missing."""
    with command(as_json, verbose) as show:
        from harness.tools.doctor import diagnose

        result = diagnose()
        show(asdict(result), lambda: reports.diagnosis(result))
