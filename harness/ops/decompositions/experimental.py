"""The experimental operators that ONNX retired after opset 9, and that old model zoos hold."""

import numpy as np
import onnx_ir as ir

from harness.ops.builder import Builder, decomposes
from harness.ops.registry import op_of

SCALED_CURVES = {"ScaledTanh": "Tanh", "ParametricSoftplus": "Softplus"}


def scaled_curve(g: Builder, op: str, x: ir.Value, alpha: float, beta: float) -> ir.Value:
    return g.op("Mul", g.op(SCALED_CURVES[op], g.op("Mul", x, beta)), alpha)


@decomposes(" ".join(SCALED_CURVES))
def curve(g: Builder) -> ir.Value:
    return scaled_curve(g, op_of(g.node), g[0], g.required("alpha"), g.required("beta"))


@decomposes("Affine")
def affine(g: Builder) -> ir.Value:
    return g.op("Add", g.op("Mul", g[0], g.attr("alpha", 1.0)), g.attr("beta", 0.0))


@decomposes("Scale ImageScaler")
def scale(g: Builder) -> ir.Value:
    bias = g.attr("bias") and g.constant(np.reshape(g.attr("bias"), (-1, 1, 1)), g[0].dtype)
    return g.plus(g.op("Mul", g[0], g.attr("scale", 1.0)), bias)


@decomposes("Crop")
def crop(g: Builder) -> ir.Value:
    """`scale` is the height and the width of the result."""
    (left, top, right, bottom), (height, width) = g.required("border"), g.shape(g[0])[2:]
    height, width = g.attr("scale", (height - top - bottom, width - left - right))
    return g.slice(g.slice(g[0], 2, top, top + height), 3, left, left + width)


@decomposes("DynamicSlice", shape_inputs=(1, 2, 3))
def dynamic_slice(g: Builder) -> ir.Value:
    if g.opset >= 10:
        return g.op("Slice", *g.inputs(4))
    given = zip(("starts", "ends", "axes"), g.inputs(4)[1:], strict=True)
    return g.op("Slice", g[0], **{name: g.array(x).tolist() for name, x in given if x})


@decomposes("MeanVarianceNormalization")
def mean_variance_norm(g: Builder) -> ir.Value | None:
    if g.opset >= 9:
        return None
    axes = [axis for axis in range(g.rank(g[0])) if axis != 1 or g.attr("across_channels")]
    centred = g.op("Sub", g[0], g.reduce("ReduceMean", g[0], axes))
    if not g.attr("normalize_variance", 1):
        return centred
    variance = g.reduce("ReduceMean", g.op("Mul", centred, centred), axes)
    return g.op("Div", centred, g.op("Sqrt", variance))


@decomposes("ConstantFill GivenTensorFill")
def fill(g: Builder) -> ir.Value:
    shape = g.attr("shape", ())
    if g[0]:
        shape = g.array(g[0]).tolist() if g.attr("input_as_shape") else g.shape(g[0])
    shape = (*shape, *g.attr("extra_shape", ()))
    values = np.resize(g.attr("values", g.attr("value", 0.0)), shape)
    return g.constant(values, ir.DataType(g.attr("dtype", ir.DataType.FLOAT)))
