"""The shapes that each node really takes on a sample, from ONNX Runtime's own profiler."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path

import onnx_ir as ir

from harness.errors import InputError
from harness.frontend import ort
from harness.ops.graph import inner_nodes, reads, remove_dead_nodes
from harness.support.options import Feeds, Shape

Call = tuple[list[Shape], list[Shape]]
_SUFFIX = "_kernel_time"


def runnable_nodes(model: ir.Model) -> set[ir.Node]:
    """Those of the main graph that neither are unknown operators nor follow one."""
    found: set[ir.Node] = set()
    for node in model.graph:
        is_known = all(inner.domain == "" for inner in (node, *inner_nodes(node)))
        if is_known and all(v.producer() is None or v.producer() in found for v in reads(node)):
            found.add(node)
    return found


def trace(model: ir.Model, feeds: Feeds) -> dict[str, list[Call]]:
    """By node name, the shapes of the operands and results of each time that it ran."""
    names, part = {node.name for node in runnable_nodes(model)}, model.clone()
    if len(names) < len(model.graph):
        part.graph.outputs[:] = [
            v for n in part.graph if n.name in names for v in n.outputs if v.name
        ]
        remove_dead_nodes(part)
    calls: dict[str, list[Call]] = defaultdict(list)
    if not names:
        return calls
    with tempfile.TemporaryDirectory() as folder:
        try:
            session = ort.open_session(part, optimise=False, trace_to=Path(folder, "trace"))
            session.run(None, feeds)
        except ort.OrtError as error:
            raise InputError(f"ONNX Runtime cannot run the model on --inputs: {error}") from error
        events = json.loads(Path(session.end_profiling()).read_bytes(), strict=False)
    for event in events:
        if event["name"].endswith(_SUFFIX):
            inputs, outputs = (
                [tuple(*tensor.values()) for tensor in event["args"][f"{side}_type_shape"]]
                for side in ("input", "output")
            )
            calls[event["name"].removesuffix(_SUFFIX)].append((inputs, outputs))
    return calls
