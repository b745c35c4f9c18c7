"""Reporting and writing the part of a model that runs on the host."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from harness.artifact.manifest import TailSpec
from harness.artifact.report import Fallback
from harness.errors import InputError
from harness.frontend import ort
from harness.frontend.analysis.samples import sample_inputs
from harness.frontend.passes.split_tail import Tail
from harness.ops.cost import flops_of
from harness.ops.nodes import spec_of
from harness.ops.registry import op_of
from harness.support.arrays import write_arrays
from harness.support.diagnostics import Diagnostics


def report_tail(tail: Tail, diagnostics: Diagnostics) -> list[Fallback]:
    first = next(iter(tail.reasons))
    diagnostics.found(
        "host_tail",
        first.name,
        f"From this {first.op_type} on, {len(tail.reasons)} nodes run on the host, in numpy: "
        f"{tail.reasons[first]}.",
    )
    return [
        Fallback(str(n.name), op_of(n), f"on the host: {why}") for n, why in tail.reasons.items()
    ]


def sampled_flops(tail: Tail, static: ir.Model, diagnostics: Diagnostics) -> int:
    """The tail's work depends on the data, so it is counted on a seeded sample."""
    counts = []

    def count(node: dict[str, Any], operands: list[Any], results: list[Any]) -> None:
        inputs, outputs = (
            [x.shape for x in side if hasattr(x, "shape")] for side in (operands, results)
        )
        if node["op"] not in ("If", "Loop", "Scan"):
            counts.append(flops_of(node["op"], inputs, outputs, node["attributes"]))

    try:
        handed = ort.open_session(static).run(None, sample_inputs(static)[0])
        replace(tail.program, observer=count)(handed)
    except (InputError, ort.OrtError) as error:
        diagnostics.found(
            "uncounted_flops", None, f"The shares of FLOPs leave the host's out: {error}"
        )
    return sum(counts)


def write_tail(tail: Tail, static: ir.Model, folder: Path, prefix: str) -> TailSpec:
    spec = TailSpec(
        f"{prefix}tail.json", f"{prefix}tail.npz", list(map(spec_of, static.graph.outputs))
    )
    stored = {"opset": tail.program.opset, "graph": tail.program.graph}
    (folder / spec.program).write_text(json.dumps(stored))
    write_arrays(folder / spec.constants, tail.program.constants)
    return spec
