"""Commands that take a model."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from harness.cli import flags
from harness.cli.terminal import command
from harness.journal import log
from harness.printing import reports


def compile(
    model: flags.Model,
    target: Annotated[str, Option(metavar="trt|cuda|cpu", help="What to build for.")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="Default: build/MODEL-TARGET.")
    ] = None,
    shapes: flags.Shapes = None,
    constants: flags.Constants = None,
    outputs: flags.Outputs = None,
    precision: flags.Precision = "fp32",
    inputs: flags.Samples = None,
    pins: flags.Pins = None,
    dense: flags.Dense = False,
    arch: Annotated[
        str | None, Option(metavar="sm_89", help="The GPU or CPU. Default: this machine's.")
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="OP_OR_NODE", help="Keep it off TensorRT. Repeatable.")
    ] = None,
    require_full: Annotated[
        bool, Option("--require-full", help="Fail if any node stays off TensorRT.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Stop after partitioning.")] = False,
    strict: flags.Strict = False,
    dump: Annotated[Path | None, Option(metavar="DIR", help="Write each stage's graph.")] = None,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Build a model into an artifact."""
    with command(as_json, verbose) as show:
        from harness import api

        settings = flags.model_settings(shapes, constants, outputs, precision, inputs, pins, dense)
        report = api.compile(
            model,
            target,
            output,
            **settings,
            arch=arch,
            exclude=flags.comma_separated(exclude),
            require_full=require_full,
            dry_run=dry_run,
            strict=strict,
            dump=dump,
        )
        reports.warn_of(report.findings)
        show(report.to_json(), lambda: reports.build(report))


def simplify(
    model: flags.Model,
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.onnx", help="The result.")],
    shapes: flags.Shapes = None,
    constants: flags.Constants = None,
    outputs: flags.Outputs = None,
    precision: flags.Precision = "fp32",
    inputs: flags.Samples = None,
    pins: flags.Pins = None,
    dense: flags.Dense = False,
    break_cycles: Annotated[
        bool, Option("--break-cycles", help="Write Splits as Slices, for TVM's own partitioner.")
    ] = False,
    strict: flags.Strict = False,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Write a model's static, folded graph as plain ONNX."""
    with command(as_json, verbose) as show:
        settings = flags.model_settings(shapes, constants, outputs, precision, inputs, pins, dense)
        options = flags.one_static_graph(settings)

        from harness.evaluate.simplify import simplify
        from harness.graph.source import locate

        result = simplify(locate(model), output, options, break_cycles, strict)
        reports.warn_of(result.findings)
        for warning in result.check.warnings if result.check else ():
            log.warning(warning)
        show(asdict(result), lambda: reports.simplified(result))
        raise typer.Exit(0 if result.output else 1)
