"""The largest magnitude that each float32 tensor takes on sample inputs."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from harness.errors import InputError
from harness.frontend import ort
from harness.ops.graph import Editor
from harness.ops.nodes import constant_of
from harness.support.options import Feeds


def scan_ranges(model: ir.Model, samples: Sequence[Feeds]) -> dict[ir.Value, float]:
    graph, editor = model.graph, Editor(model)
    computed = [value for node in graph for value in node.outputs if value.name]
    watched = [value for value in (*graph.inputs, *computed) if value.dtype == ir.DataType.FLOAT]
    added: list[ir.Node] = []
    for value in watched:
        # Reducing inside the graph keeps memory at that of one ordinary run.
        added.append(editor.node("Abs", [value], f"{value.name}/abs"))
        added.append(editor.node("ReduceMax", added[-1].outputs, f"{value.name}/peak", keepdims=0))
        added[-1].outputs[0].dtype = ir.DataType.FLOAT
    outputs, probes = list(graph.outputs), [node.outputs[0] for node in added[1::2]]
    graph.extend(added)
    graph.outputs.extend(probes)
    try:
        session, names = ort.open_session(model, optimise=False), [v.name for v in probes]
        runs = [session.run(names, sample) for sample in samples] if probes else [[]]
    except ort.OrtError as error:
        raise InputError(
            f"The FP16 range scan could not run the model: {error}. Give real inputs with --inputs."
        ) from error
    finally:
        graph.outputs[:] = outputs
        graph.remove(added, safe=True)
    peaks = dict(zip(watched, np.fmax.reduce(np.array(runs, float)).tolist(), strict=True))
    for value in graph.initializers.values():
        if value.dtype == ir.DataType.FLOAT and (data := constant_of(value)) is not None:
            peaks[value] = float(np.max(np.abs(data), where=np.isfinite(data), initial=0))
    return peaks
