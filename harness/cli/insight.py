"""Commands that show what a model costs, what it finds, and where it goes wrong."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from harness.cli import flags
from harness.cli.printing import costs, reports
from harness.cli.terminal import command


def profile(
    model: flags.Model,
    shapes: flags.Shapes = None,
    constants: flags.Constants = None,
    outputs: flags.Outputs = None,
    precision: flags.Precision = "fp32",
    keep_fp32: flags.KeepFp32 = None,
    inputs: flags.Samples = None,
    pins: flags.Pins = None,
    dense: flags.Dense = False,
    bounds: Annotated[
        list[str] | None,
        Option("--bound", metavar="NAME=N", help="Bound a size that depends on the data."),
    ] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write a row for each node.")] = None,
    html: flags.Html = None,
    strict: flags.Strict = False,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Count a model's MACs, parameters and bytes, without compiling it."""
    with command(as_json, verbose, [csv, html]) as show:
        settings = flags.model_settings(
            shapes, constants, outputs, precision, keep_fp32, inputs, pins, dense
        )

        from harness.support.options import parse_bounds
        from harness.tools.profile.run import profile

        path = flags.checked_model(model, constants, inputs, [csv, html])
        result = profile(path, flags.one_static_graph(settings), parse_bounds(bounds or ()), strict)
        if csv:
            costs.write_csv(result, csv)
        if html:
            from harness.cli.printing.html import write_report

            write_report(html, result)
        reports.warn_of(result.findings)
        show(asdict(result), lambda: costs.summary(result))


def predict(
    artifact: flags.ArtifactPath,
    images: Annotated[list[Path], Argument(metavar="IMAGE...", help="Images, or folders.")],
    conf: Annotated[float, Option(help="The least score.")] = 0.25,
    iou: Annotated[float, Option(help="The most overlap within a class.")] = 0.7,
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="For the images and the JSON.")
    ] = Path("build/predictions"),
    emulate: flags.Emulate = False,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Find objects in images with a YOLO model."""
    with command(as_json, verbose) as show:
        from harness import InputError, api
        from harness.tools.predict.run import predict

        with api.load(artifact, emulate=emulate) as session:
            is_timed = not emulate or not session.artifact.manifest.on_gpu
            result = predict(session, images, output, conf, iou, is_timed)
        show(result, lambda: reports.predictions(result, output))
        raise typer.Exit(InputError.exit_status if result["unreadable"] else 0)


def debug(
    model: flags.Model,
    target: flags.Target,
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="For the smallest failing model.")
    ] = Path("build/debug"),
    shapes: flags.Shapes = None,
    constants: flags.Constants = None,
    outputs: flags.Outputs = None,
    precision: flags.Precision = "fp32",
    keep_fp32: flags.KeepFp32 = None,
    inputs: flags.Samples = None,
    pins: flags.Pins = None,
    dense: flags.Dense = False,
    arch: flags.Arch = None,
    exclude: flags.Exclude = None,
    emulate: flags.Emulate = False,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Find the stage and the node at which a build fails or goes wrong."""
    with command(as_json, verbose) as show:
        settings = flags.model_settings(
            shapes, constants, outputs, precision, keep_fp32, inputs, pins, dense
        )

        from harness.support.options import BuildOptions
        from harness.tools.debug.run import OUTPUT_FILES, debug

        build = BuildOptions(target, arch, flags.comma_separated(exclude))
        written = [output / name for name in OUTPUT_FILES]
        path = flags.checked_model(model, constants, inputs, written)
        result = debug(path, flags.one_static_graph(settings), build, output, emulate)
        show(asdict(result), lambda: reports.fault(result))
        raise typer.Exit(1 if result.stage else 0)
