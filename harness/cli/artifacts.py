"""Commands that take an artifact."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from harness.cli import flags
from harness.cli.terminal import command
from harness.journal import log
from harness.printing import reports
from harness.printing.text import say


def run(
    artifact: flags.ArtifactPath,
    inputs: Annotated[Path, Option(metavar="IN.npz", help="An array for each input, by name.")],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.npz", help="The results.")],
    emulate: flags.Emulate = False,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Run an artifact once."""
    with command(as_json, verbose, [output]) as show:
        from harness import api
        from harness.arrays import read_arrays, write_arrays
        from harness.artifact import Artifact
        from harness.outputs import require_separate
        from harness.staging import staged_file

        feeds, opened = read_arrays(inputs), Artifact.open(artifact)
        require_separate([inputs, *opened.dependencies()], [output])
        with api.open_session(opened, emulate=emulate) as session:
            names = [spec.name for spec in session.get_outputs()]
            results = dict(zip(names, session.run(None, feeds), strict=True))
        with staged_file(output) as staging:
            write_arrays(staging, results)
        is_emulated = emulate and session.artifact.manifest.target != "cpu"
        specs = [{"name": k, "dtype": v.dtype.name, "shape": v.shape} for k, v in results.items()]
        data = {"output": str(output), "outputs": specs, "emulated": is_emulated}
        how = " (emulated)" if is_emulated else ""
        show(data, lambda: say(f"Wrote {', '.join(names)} to {output}{how}"))


def verify(
    artifact: flags.ArtifactPath,
    inputs: flags.Samples = None,
    model: flags.SourceModel = None,
    atol: Annotated[float | None, Option(help="A plain absolute tolerance.")] = None,
    rtol: Annotated[float | None, Option(help="A plain relative tolerance.")] = None,
    emulate: flags.Emulate = False,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Compare an artifact with ONNX Runtime on the original model."""
    with command(as_json, verbose) as show:
        from harness import api
        from harness.artifact import Artifact
        from harness.evaluate.results import proof_of
        from harness.evaluate.runner import Runner
        from harness.evaluate.tolerance import Tolerance
        from harness.evaluate.verify import verify_artifact

        opened, samples = Artifact.open(artifact), flags.read_samples(inputs)
        tolerance = Tolerance.of(opened.manifest, emulate, atol, rtol)
        with api.open_session(opened, emulate=emulate) as session:
            result = verify_artifact(
                Runner.of(artifact, session), opened, model, tolerance, samples
            )
        for warning in result.warnings:
            log.warning(warning)
        proof = proof_of(opened.manifest, emulate)
        show(asdict(result) | {"proof": proof}, lambda: reports.verification(result, proof))
        if not result.passed:
            words = [
                "python",
                "-m",
                "harness",
                "debug",
                model or opened.build_record["source"]["path"],
            ]
            words += ["--target", opened.manifest.target, "--precision", opened.manifest.precision]
            words += [
                f"--shape={s.name}:{list(s.shape)}".replace(", ", ",")
                for s in opened.manifest.inputs
            ]
            words += [f"--inputs={file}" for file in inputs or ()] + ["--emulate"] * emulate
            log.warning(
                "To find the node at fault, with any other model flags: %s", shlex.join(words)
            )
        raise typer.Exit(0 if result.passed else 1)


def bench(
    artifacts: Annotated[list[str], Argument(metavar="ARTIFACT...", help="Builds of one model.")],
    threads: Annotated[int | None, Option(help="For all on the CPU. Default: one a core.")] = None,
    duration: Annotated[float, Option(help="Seconds for each artifact and peer.")] = 3.0,
    per_kernel: Annotated[
        bool, Option("--per-kernel", help="Also time each kernel of a cpu build.")
    ] = False,
    inputs: flags.Samples = None,
    model: flags.SourceModel = None,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Verify artifacts, then time them beside every peer that is installed."""
    with command(as_json, verbose) as show:
        from harness.evaluate.bench import bench

        result = bench(artifacts, threads, duration, flags.read_samples(inputs), model, per_kernel)
        for warning in result.warnings:
            log.warning(warning)
        show(asdict(result), lambda: reports.benchmark(result))


def bundle(
    artifact: flags.ArtifactPath,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The bundle.")],
    python: Annotated[
        str | None, Option(metavar="3.12", help="The Python that will run it. Default: this one.")
    ] = None,
    inputs: flags.Samples = None,
    model: flags.SourceModel = None,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Pack an artifact to run, verify and bench where only numpy is installed."""
    with command(as_json, verbose) as show:
        from harness.artifact import Artifact
        from harness.bundle.write import write_bundle
        from harness.outputs import require_separate
        from harness.sources import locate, model_files

        needed = [*Artifact.open(artifact).dependencies(), *(inputs or ())]
        require_separate(needed + (model_files(locate(model)) if model else []), folder=output)
        size = write_bundle(artifact, output, python, flags.read_samples(inputs), model)
        message = f"Wrote {output} ({size / 1e6:.1f} MB). Try: python {output} verify"
        show({"bundle": str(output), "bytes": size}, lambda: say(message))
