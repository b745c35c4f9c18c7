"""ONNX Runtime on the CPU, as the authority on what a node or a model computes."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as _state

from harness.graph import storage
from harness.graph.edit import constant_of, operands
from harness.machine import cache_folder

# ONNX Runtime's exceptions have no common base.
FAILURES: tuple[type[Exception], ...] = (
    RuntimeError,
    *(
        kind
        for kind in vars(_state).values()
        if isinstance(kind, type) and issubclass(kind, Exception)
    ),
)
_OLDEST_OPSET = 7  # That ONNX Runtime reads.


def open_session(
    model: Path | onnx.ModelProto | ir.Model,
    *,
    optimise: bool = True,
    threads: int = 0,
    spin: bool = False,
    providers: Sequence[Any] = ("CPUExecutionProvider",),
    sizes: Mapping[str, int] | None = None,
    trace_to: Path | None = None,
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Failures arrive as exceptions.
    options.intra_op_num_threads = threads
    for name, size in (sizes or {}).items():
        options.add_free_dimension_override_by_name(name, size)
    if trace_to:
        options.enable_profiling, options.profile_file_prefix = True, str(trace_to)
        # Packed weights would be missing from the trace's lists of shapes.
        options.add_session_config_entry("session.disable_prepacking", "1")
    if not spin:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL

    def opened(source: str | bytes) -> onnxruntime.InferenceSession:
        return onnxruntime.InferenceSession(source, options, providers=providers, enable_fallback=0)

    if isinstance(model, ir.Model):
        if storage.is_large(model):
            with tempfile.TemporaryDirectory(dir=cache_folder("models")) as folder:
                storage.write(model, path := Path(folder, "model.onnx"))
                return opened(str(path))
        model = ir.to_proto(model)
    return opened(str(model) if isinstance(model, Path) else model.SerializeToString())


def evaluate_node(
    node: ir.Node, opset: int, feeds: dict[str, np.ndarray] | None = None
) -> list[np.ndarray | None] | None:
    """The outputs of a node whose inputs are constants or in `feeds`; None if it cannot be run."""
    if node.domain != "" or not onnx.defs.has(node.op_type, opset):
        return None
    arrays: dict[Any, Any] = {value.name: constant_of(value) for value in operands(node)}
    arrays |= feeds or {}
    proto = ir.serde.serialize_node(node)
    names = [name for name in proto.output if name]
    graph = onnx.helper.make_graph(
        [proto],
        "node",
        [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
            for name, array in arrays.items()
        ],
        [onnx.helper.make_empty_tensor_value_info(name) for name in names],
    )
    # An operator's own version is often older than the model's, which ONNX Runtime may not know.
    version = max(onnx.defs.get_schema(node.op_type, opset).since_version, _OLDEST_OPSET)
    imports = [onnx.helper.make_opsetid("", version)]
    model = onnx.helper.make_model(graph, opset_imports=imports, ir_version=10)
    try:
        session = open_session(model, optimise=False, threads=1)
    except FAILURES:
        results = _from_reference(model, arrays)
    else:
        try:
            results = session.run(None, arrays)
        except (_state.NotImplemented, RuntimeError):
            results = _from_reference(model, arrays)
        except FAILURES:
            return None
    if results is None or not all(
        isinstance(result, np.ndarray | np.generic) for result in results
    ):
        return None
    by_name = dict(zip(names, map(np.asarray, results), strict=True))
    return [by_name.get(value.name or "") for value in node.outputs]


def _from_reference(model: onnx.ModelProto, feeds: dict[str, np.ndarray]) -> Any:
    """ONNX Runtime lacks the newest operators, and float64 or bfloat16 kernels for many others."""
    from onnx.reference import ReferenceEvaluator

    try:
        return ReferenceEvaluator(model).run(None, feeds)
    except Exception:  # It has no errors of its own.
        return None
