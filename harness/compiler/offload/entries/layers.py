"""Convolutions, pooling, products and resampling, with channels first."""

from typing import Any

from tvm import relax

from harness.compiler.dataflow import Expr, dtype_of, ints, shape_of
from harness.compiler.offload.table import offloads, short_name
from harness.compiler.offload.writer import Writer, int64, require

_CHANNELS_FIRST = ("NCW", "NCHW", "NCDHW")
_RANKS = ("1d", "2d", "3d")


def _require_plain(call: Expr, *layouts: str) -> None:
    require(set(layouts) <= set(_CHANNELS_FIRST), "its channels are not first")
    require(dtype_of(call) == dtype_of(call.args[0]), "its result has another type")


def _window(call: Expr) -> dict[str, Any]:
    return {"strides": ints(call.attrs.strides), "pads": ints(call.attrs.padding)}


@offloads(*(f"nn.conv{rank}{kind}" for rank in _RANKS for kind in ("", "_transpose")))
def convolution(graph: Writer, call: Expr) -> str:
    attrs, transposed = call.attrs, short_name(call).endswith("transpose")
    _require_plain(call, attrs.data_layout, attrs.out_layout)
    kernel_layout = ("IO" if transposed else "OI") + attrs.data_layout[2:]
    require(attrs.kernel_layout == kernel_layout, f"its weights are not {kernel_layout}")
    settings = _window(call) | {"dilations": ints(attrs.dilation), "group": int(attrs.groups)}
    settings["kernel_shape"] = shape_of(call.args[1])[2:]
    if transposed:
        settings["output_padding"] = ints(attrs.output_padding)
    return graph.node("ConvTranspose" if transposed else "Conv", *call.args, **settings)


@offloads(*(f"nn.{kind}_pool{rank}" for rank in _RANKS for kind in ("max", "avg")))
def pool(graph: Writer, call: Expr) -> str:
    attrs, x = call.attrs, call.args[0]
    _require_plain(call, attrs.layout, attrs.out_layout)
    kernel, pads = ints(attrs.pool_size), ints(attrs.padding)
    require(set(ints(attrs.dilation)) == {1}, "TensorRT has no dilated pooling")
    require(all(int64(pads) < kernel * 2), "its padding is as wide as its window")
    settings = _window(call) | {"kernel_shape": kernel, "ceil_mode": int(attrs.ceil_mode)}
    if short_name(call).startswith("max"):
        return graph.node("MaxPool", x, **settings)
    return graph.node("AveragePool", x, count_include_pad=int(attrs.count_include_pad), **settings)


@offloads(*(f"nn.adaptive_avg_pool{rank}" for rank in _RANKS))
def adaptive_pool(graph: Writer, call: Expr) -> str:
    _require_plain(call, call.attrs.layout, call.attrs.out_layout)
    window, rest = divmod(int64(shape_of(call.args[0])[2:]), shape_of(call)[2:])
    require(not rest.any(), "its windows differ in size")
    sizes = window.tolist()
    return graph.node("AveragePool", call.args[0], kernel_shape=sizes, strides=sizes)


@offloads("matmul")
def matmul(graph: Writer, call: Expr) -> str:
    _require_plain(call)
    return graph.node("MatMul", *call.args)


@offloads("einsum")
def einsum(graph: Writer, call: Expr) -> str:
    equation = str(call.attrs.subscripts).replace(" ", "")
    terms = equation.partition("->")[0].split(",")
    require(isinstance(call.args[0], relax.Tuple), "it reads a tuple")
    require(
        len(terms) <= 2 and all(len(set(term)) == len(term) for term in terms),
        "TensorRT's Einsum takes two operands, with no ellipsis and no diagonal",
    )
    return graph.node("Einsum", *call.args[0].fields, equation=equation)


@offloads("image.resize2d", only_moves=True)
def resize(graph: Writer, call: Expr) -> str:
    attrs = call.attrs
    _require_plain(call, attrs.layout)
    transform = str(attrs.coordinate_transformation_mode)
    require(transform != "tf_crop_and_resize", "TensorRT does not crop as it resizes")
    settings: dict[str, Any] = {"mode": attrs.method, "coordinate_transformation_mode": transform}
    if attrs.method == "nearest_neighbor":
        require(attrs.rounding_method not in ("round", ""), "it rounds ties to even")
        settings |= {"mode": "nearest", "nearest_mode": attrs.rounding_method}
    elif attrs.method == "cubic":
        require(not attrs.cubic_exclude, "TensorRT does not exclude outside samples")
        settings["cubic_coeff_a"] = float(attrs.cubic_alpha)
    return graph.node("Resize", call.args[0], "", "", int64(shape_of(call)), **settings)


@offloads("image.grid_sample")
def grid_sample(graph: Writer, call: Expr) -> str:
    attrs = call.attrs
    require(attrs.layout == "NCHW", "TensorRT samples two axes, with channels first")
    require(shape_of(call.args[1])[1] == 2, "its grid has the coordinates last")
    grid = graph.node("Transpose", call.args[1], perm=[0, 2, 3, 1])
    return graph.node(
        "GridSample",
        call.args[0],
        grid,
        mode=attrs.method,
        padding_mode=attrs.padding_mode,
        align_corners=int(attrs.align_corners),
    )
