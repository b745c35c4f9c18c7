"""Symmetric Q/DQ, which TensorRT folds into INT8 layers."""

import numpy as np

from harness.backends.tensorrt.offload.table import offloads, short_name
from harness.backends.tensorrt.offload.writer import Writer, require
from harness.support.relax.exprs import Expr, array_of, dtype_of, is_constant, shape_of


@offloads("quantize", "dequantize", types=frozenset({"float32", "int8"}))
def quantise(graph: Writer, call: Expr) -> str:
    x, scale, zero = call.args
    require({dtype_of(x), dtype_of(call)} == {"float32", "int8"}, "it is not from float32 to int8")
    require(is_constant(scale) and is_constant(zero), "its scale is computed at run time")
    require(np.all(array_of(scale) > 0) and not array_of(zero).any(), "it is not symmetric")
    axis = {"axis": int(call.attrs.axis) % len(shape_of(x))} if shape_of(scale) else {}
    return graph.node(f"{short_name(call).capitalize()}Linear", x, scale, zero, **axis)
