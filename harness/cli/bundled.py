"""`python BUNDLE run|verify|bench`, with the standard library and numpy alone."""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from harness.api import load
from harness.artifact import bundle
from harness.cli.printing import reports
from harness.cli.printing.text import printable, say
from harness.errors import CheckError, HarnessError, explaining_out_of_memory
from harness.runtime.session import Session
from harness.support.arrays import read_arrays, write_arrays
from harness.support.machine import cpu_name, find_gpu, usable_threads
from harness.support.outputs import is_standard_output, require_separate
from harness.support.staging import staged_file
from harness.tools.bench.results import Benchmark, conclude
from harness.tools.bench.timing import time_runners
from harness.tools.verify.compare import compare
from harness.tools.verify.limits import limits_from_arrays
from harness.tools.verify.results import Verification, proof_of
from harness.tools.verify.runner import Runner
from harness.tools.verify.tolerance import Tolerance

Outcome = tuple[dict[str, Any], Callable[[], None]]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if "--json" in sys.argv:
            print(json.dumps({"error": message, "exit_status": 2}, indent=2))
        super().error(message)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(description="A compiled model with its runtime.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="Run the model once.")
    run.add_argument("--inputs", type=Path, metavar="IN.npz", help="Default: the bundle's sample.")
    run.add_argument("-o", "--output", type=Path, metavar="OUT.npz", default=Path("results.npz"))
    verify = commands.add_parser("verify", help="Compare with the bundle's reference outputs.")
    verify.add_argument("--atol", type=float)
    verify.add_argument("--rtol", type=float)
    bench = commands.add_parser("bench", help="Verify, and then time the model.")
    bench.add_argument("--duration", type=float, default=3.0, metavar="SECONDS")
    bench.set_defaults(emulate=False, atol=None, rtol=None)
    for command in (run, verify):
        command.add_argument("--emulate", action="store_true", help="Needs g++ and CUDA's headers.")
    for command in (run, verify, bench):
        command.add_argument("--threads", type=int)
        command.add_argument("--json", action="store_true")
    return parser


def _outputs(session: Session, inputs: Path) -> dict[str, Any]:
    names = [spec.name for spec in session.get_outputs()]
    return dict(zip(names, session.run(None, read_arrays(inputs)), strict=True))


def _run(folder: Path, session: Session, flags: argparse.Namespace) -> Outcome:
    inputs = flags.inputs or folder / bundle.INPUTS
    own = json.loads((folder / bundle.INDEX).read_bytes())["files"]
    needed = [inputs, *(folder / name for name in (bundle.INDEX, *own))]
    require_separate(needed + session.artifact.dependencies(), [flags.output])
    results = _outputs(session, inputs)
    with staged_file(flags.output) as staging:
        write_arrays(staging, results)
    return {"output": str(flags.output)}, lambda: say(
        f"Wrote {', '.join(results)} to {flags.output}"
    )


def _verify(folder: Path, session: Session, flags: argparse.Namespace) -> Outcome:
    manifest, index = session.artifact.manifest, json.loads((folder / bundle.INDEX).read_bytes())
    outputs = compare(
        _outputs(session, folder / bundle.INPUTS),
        read_arrays(folder / bundle.OUTPUTS),
        Tolerance.of(manifest, flags.emulate, flags.atol, flags.rtol),
        {name: set(counts) for name, counts in index["ranked"].items()},
        index["steps"],
        limits_from_arrays(read_arrays(folder / bundle.LIMITS)) or None,
    )
    passed = all(output.passed for output in outputs)
    result = Verification(
        passed, 1, outputs, index["warnings"] + ([] if passed else index["causes"])
    )
    for warning in result.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    proof = proof_of(manifest, flags.emulate)
    return asdict(result) | {"proof": proof}, lambda: reports.verification(result, proof)


def _bench(folder: Path, session: Session, flags: argparse.Namespace) -> Outcome:
    if not _verify(folder, session, flags)[0]["passed"]:
        raise CheckError("The model is not timed, since it is wrong. `verify` shows how.")
    gpu, feeds = find_gpu(), read_arrays(folder / bundle.INPUTS)
    result = Benchmark(cpu_name(), gpu.name if gpu else None, usable_threads(flags.threads))
    result.timings = time_runners([(Runner.of(folder.name, session), feeds)], flags.duration)
    conclude(result, 1)
    for warning in result.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    return asdict(result), lambda: reports.benchmark(result)


def main(folder: Path) -> None:
    flags = _parser().parse_args()
    command = {"run": _run, "verify": _verify, "bench": _bench}[flags.command]
    if flags.command == "run" and is_standard_output(flags.output):
        sys.stdout = sys.stderr  # The results go there.
    try:
        with (
            explaining_out_of_memory(),
            load(folder / bundle.ARTIFACT, threads=flags.threads, emulate=flags.emulate) as session,
        ):
            data, print_for_people = command(folder, session, flags)
    except HarnessError as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        data, print_for_people = (
            {"error": str(error), "exit_status": error.exit_status},
            lambda: None,
        )
    if flags.json:
        print(json.dumps(data, indent=2))
    else:
        print_for_people()
    sys.exit(data.get("exit_status", int(not data.get("passed", True))))
