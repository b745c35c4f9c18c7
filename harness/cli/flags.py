"""Flags that several commands share."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from harness.support.options import Feeds, ModelOptions

Model = Annotated[str, Argument(metavar="MODEL", help="An ONNX file, or hf://ORG/REPO/PATH.")]
ArtifactPath = Annotated[str, Argument(metavar="ARTIFACT", help="A folder from `compile`.")]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="NAME:1x3x640x640", help="Size an input; again for more shapes."),
]
Constants = Annotated[
    list[str] | None,
    Option("--const", metavar="NAME=VALUE", help="Fix an input to a constant. Repeatable."),
]
Outputs = Annotated[
    list[str] | None, Option("--outputs", metavar="A,B", help="Cut the model at these tensors.")
]
Pins = Annotated[
    list[str] | None, Option("--pin-if", metavar="NODE=then|else", help="Fix a branch. Repeatable.")
]
Dense = Annotated[bool, Option("--dense", help="Compute every expert, with no If or NonZero.")]
KeepFp32 = Annotated[
    list[str] | None,
    Option("--keep-fp32", metavar="OP_OR_NODE", help="Leave it out of FP16. Repeatable."),
]
Target = Annotated[str, Option(metavar="trt|cuda|cpu", help="What to build for.")]
Arch = Annotated[
    str | None, Option(metavar="sm_89", help="The GPU or CPU. Default: this machine's.")
]
Exclude = Annotated[
    list[str] | None, Option(metavar="OP_OR_NODE", help="Keep it off TensorRT. Repeatable.")
]
Html = Annotated[Path | None, Option(metavar="FILE", help="Write a report that needs no network.")]
Strict = Annotated[bool, Option("--strict", help="Fail on any finding in the model.")]
Precision = Annotated[
    str, Option(metavar="fp32|fp16", help="Inputs and outputs keep their types in both.")
]
Samples = Annotated[
    list[Path] | None,
    Option("--inputs", metavar="IN.npz", help="Real inputs, instead of seeded ones. Repeatable."),
]
SourceModel = Annotated[
    str | None, Option("--model", metavar="MODEL", help="The original model, if it has moved.")
]
Emulate = Annotated[bool, Option("--emulate", help="Run a GPU build on the CPU, slowly.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Verbose = Annotated[bool, Option("--verbose", help="Show tracebacks and TensorRT's log.")]


def read_samples(files: list[Path] | None) -> list["Feeds"]:
    from harness.support.arrays import read_arrays

    return [read_arrays(file) for file in files or ()]


def input_files(constants: Constants, inputs: Samples) -> list[Path]:
    """The files that the model flags name."""
    from harness.support.options import constant_files

    return [*constant_files(constants or ()), *(inputs or ())]


def checked_model(
    model: str, constants: Constants, inputs: Samples, outputs: Iterable[Path | None]
) -> Path:
    """The model's file, once it is clear that no output replaces it or another input."""
    from harness.support.outputs import require_separate
    from harness.support.sources import locate, model_files

    path = locate(model)
    require_separate([*model_files(path), *input_files(constants, inputs)], outputs)
    return path


def comma_separated(flags: list[str] | None) -> list[str]:
    return [name.strip() for flag in flags or () for name in flag.split(",") if name.strip()]


def model_settings(
    shapes: Shapes,
    constants: Constants,
    outputs: Outputs,
    precision: str,
    keep_fp32: KeepFp32,
    inputs: Samples,
    pins: Pins,
    dense: bool,
) -> dict[str, Any]:
    """The model flags, as arguments of `harness.compile`."""
    from harness.support.options import parse_constants, parse_shapes

    return {
        "shapes": parse_shapes(shapes or ()),
        "constants": parse_constants(constants or ()),
        "outputs": comma_separated(outputs),
        "precision": precision,
        "keep_fp32": keep_fp32 or [],
        "samples": read_samples(inputs),
        "pin_if": dict(flag.rpartition("=")[::2] for flag in pins or ()),
        "dense": dense,
    }


def one_static_graph(settings: dict[str, Any]) -> "ModelOptions":
    from harness.errors import InputError
    from harness.support.options import ModelOptions, specialisations

    shapes, *others = specialisations(settings["shapes"])
    if others:
        raise InputError("Only `compile` takes several shapes for an input. Give one.")
    return ModelOptions(shapes, **{key: settings[key] for key in settings.keys() - {"shapes"}})
