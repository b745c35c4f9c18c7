"""The largest magnitude that each float32 tensor takes on sample inputs."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from harness.errors import InputError
from harness.graph import ort
from harness.graph.edit import Editor, constant_of
from harness.options import Feeds


def scan_ranges(model: ir.Model, samples: Sequence[Feeds]) -> dict[ir.Value, float]:
    graph, editor = model.graph, Editor(model)
    computed = [value for node in graph for value in node.outputs if value.name]
    watched = [value for value in (*graph.inputs, *computed) if value.dtype == ir.DataType.FLOAT]
    proto = ir.to_proto(model)
    probes = []
    for value in watched:
        # Reducing inside the graph keeps memory at that of one ordinary run.
        magnitude, peak = (
            editor.fresh_name(f"{value.name}/abs"),
            editor.fresh_name(f"{value.name}/peak"),
        )
        proto.graph.node.append(onnx.helper.make_node("Abs", [str(value.name)], [magnitude]))
        proto.graph.node.append(onnx.helper.make_node("ReduceMax", [magnitude], [peak], keepdims=0))
        proto.graph.output.append(
            onnx.helper.make_tensor_value_info(peak, onnx.TensorProto.FLOAT, [])
        )
        probes.append(peak)
    try:
        session = ort.open_session(proto, optimise=False)
        runs = [session.run(probes, sample) for sample in samples] if probes else [[]]
    except ort.FAILURES as error:
        raise InputError(
            f"The FP16 range scan could not run the model: {error}. Give real inputs with --inputs."
        ) from error
    peaks = dict(zip(watched, np.fmax.reduce(np.array(runs, float)).tolist(), strict=True))
    for value in graph.initializers.values():
        if value.dtype == ir.DataType.FLOAT and (data := constant_of(value)) is not None:
            peaks[value] = float(np.max(np.abs(data), where=np.isfinite(data), initial=0))
    return peaks
