"""What TVM does with a model on its own: python stock_tvm.py MODEL CHECK SHAPES_AS_JSON

CHECK is `import`, `cpu` or `partition`. It prints one JSON object. This is a script that imports
nothing of ours, so that it runs under any release of TVM.
"""

import json
import sys
from typing import Any

import numpy as np
import onnx


def verdict(path: str, check: str, shapes: dict[str, list[int]]) -> dict[str, Any]:
    """`status` is `works`, `fails`, `wrong`, or `untested` where this TVM lacks the part."""
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    model, stage = onnx.load(path), "import"
    try:
        module, stage = from_onnx(model, shapes or None), check
        status, detail = _CHECKS[check](module, model, shapes)
    except Exception as error:
        last = [line for line in str(error).splitlines() if line.strip()] or [""]
        status, detail = "fails", f"{stage}: {type(error).__name__}: {last[-1].strip()[:200]}"
    return {"tvm": tvm.__version__, "status": status, "detail": detail}


def _partition(module: Any, model: onnx.ModelProto, shapes: Any) -> tuple[str, str]:
    from tvm import relax

    try:
        from tvm.relax.backend.contrib.tensorrt import partition_for_tensorrt
    except ImportError:
        return "untested", "this TVM has no partition_for_tensorrt"
    before, module = _weights(module), partition_for_tensorrt(module)
    if before - _weights(module):
        return "wrong", "partitioning loses weights"
    if relax.analysis.well_formed(module) is False:
        return "fails", "partition: the result is not well-formed"
    count = sum(bool(f.attrs and "Codegen" in f.attrs) for f in module.functions.values())
    return "works", f"{count} region{'s' * (count != 1)}"


def _weights(module: Any) -> set[bytes]:
    from tvm import relax

    found: set[bytes] = set()

    def visit(expr: Any) -> None:
        data: Any = getattr(expr, "data", getattr(expr, "value", None))
        if hasattr(data, "numpy") and data.numpy().ndim == 4:
            found.add(data.numpy().tobytes())

    for function in module.functions.values():
        if isinstance(function, relax.Function):
            relax.analysis.post_order_visit(function, visit)
    return found


def _on_the_cpu(module: Any, model: onnx.ModelProto, shapes: Any) -> tuple[str, str]:
    import onnxruntime
    import tvm

    session, random, feeds = (
        onnxruntime.InferenceSession(model.SerializeToString()),
        np.random.default_rng(0),
        {},
    )
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    for given in session.get_inputs():
        shape = shapes.get(given.name) or [n if isinstance(n, int) else 2 for n in given.shape]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(types[given.name])
        feeds[given.name] = np.asarray(
            random.standard_normal(shape) if dtype.kind == "f" else np.ones(shape), dtype
        )
    machine = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    results = machine["main"](*map(tvm.runtime.tensor, feeds.values()))
    arrays = [x.numpy() for x in ([results] if hasattr(results, "numpy") else results)]
    for got, wanted in zip(arrays, session.run(None, feeds), strict=True):
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return "wrong", f"{got.dtype} {got.shape} for {wanted.dtype} {wanted.shape}"
        if not np.allclose(got, wanted, 2e-3, 2e-3, equal_nan=True):
            return "wrong", f"off by {np.abs(got.astype(float) - wanted).max():.3g}"
    return "works", "matches"


_CHECKS = {"import": lambda *_: ("works", "imports"), "cpu": _on_the_cpu, "partition": _partition}

if __name__ == "__main__":
    print(json.dumps(verdict(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))))
