"""Reporting and writing the part of a model that runs on the host."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from harness.arrays import write_arrays
from harness.artifact import TailSpec
from harness.errors import InputError
from harness.graph import ort
from harness.graph.analysis.cost import macs_of
from harness.graph.analysis.samples import sample_inputs
from harness.graph.edit import spec_of
from harness.graph.passes.split_tail import Tail
from harness.journal import Journal
from harness.report import Fallback


def report_tail(tail: Tail, journal: Journal) -> list[Fallback]:
    first = next(iter(tail.reasons))
    journal.found(
        "host_tail",
        first.name,
        f"From this {first.op_type} on, {len(tail.reasons)} nodes run on the host, in numpy: "
        f"{tail.reasons[first]}.",
    )
    return [
        Fallback(str(n.name), n.op_type, f"on the host: {why}") for n, why in tail.reasons.items()
    ]


def sampled_flops(tail: Tail, static: ir.Model, journal: Journal) -> int:
    """The tail's work depends on the data, so it is counted on a seeded sample."""
    counts = []

    def count(node: dict[str, Any], operands: list[Any], results: list[Any]) -> None:
        inputs, outputs = (
            [getattr(x, "shape", None) for x in side] for side in (operands, results)
        )
        products = macs_of(node["op"], inputs, outputs[0], node["attributes"])
        counts.append(2 * products or sum(math.prod(shape or ()) for shape in outputs))

    try:
        handed = ort.open_session(static).run(None, sample_inputs(static)[0])
        replace(tail.program, observer=count)(handed)
    except (InputError, *ort.FAILURES) as error:  # type: ignore[misc]
        journal.found("uncounted_flops", None, f"The shares of FLOPs leave the host's out: {error}")
    return sum(counts)


def write_tail(tail: Tail, static: ir.Model, folder: Path, prefix: str) -> TailSpec:
    spec = TailSpec(
        f"{prefix}tail.json", f"{prefix}tail.npz", list(map(spec_of, static.graph.outputs))
    )
    stored = {"opset": tail.program.opset, "graph": tail.program.graph}
    (folder / spec.program).write_text(json.dumps(stored))
    write_arrays(folder / spec.constants, tail.program.constants)
    return spec
