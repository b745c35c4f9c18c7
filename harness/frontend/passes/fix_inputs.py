"""Postcondition: every graph input is a real run-time input, and has a static shape."""

import ast
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from harness.errors import InputError
from harness.ops.nodes import static_shape
from harness.support.diagnostics import Diagnostics
from harness.support.options import Shape, format_shape, require_choice


def fix_inputs(
    model: ir.Model,
    shapes: Mapping[str, Sequence[int]],
    constants: Mapping[str, Any],
    diagnostics: Diagnostics,
) -> None:
    graph = model.graph
    by_name = {str(value.name): value for value in graph.inputs}
    for name in (*shapes, *constants):
        require_choice("input", name, by_name)
    for name, value in by_name.items():
        if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING:
            raise InputError(f"Input '{name}' is a {value.type}; only numeric tensors compile.")

    named_sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        _set_shape(by_name[name], tuple(map(int, shape)), named_sizes, diagnostics)
    for name, data in constants.items():
        _set_constant(by_name[name], data)
        graph.register_initializer(by_name[name])
        diagnostics.rewrote("constant_input", name, f"Input '{name}' is fixed to a constant.")

    parameters = [value for value in graph.inputs if value.is_initializer()]
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    if frozen := [value for value in parameters if value.name not in constants]:
        diagnostics.rewrote(
            "frozen_parameters", None, f"{len(frozen)} initializers stop being inputs."
        )

    for value in graph.inputs:
        if not _is_fixed(value) and (default := _default_shape(model, value, named_sizes)):
            _set_shape(value, default, named_sizes, diagnostics)
    if unsized := [value for value in graph.inputs if not _is_fixed(value)]:
        raise InputError(_missing_shapes_message(unsized, named_sizes))


def _is_fixed(value: ir.Value) -> bool:
    shape = static_shape(value)
    return shape is not None and all(size >= 0 for size in shape)


def _dims(value: ir.Value) -> list[int | str | None]:
    """Each dimension's size, name, or None. Some exporters write -1 for an unknown size."""
    dims = [dim if isinstance(dim, int) else dim.value for dim in value.shape or ()]
    return [None if dim in (-1, "?", "") else dim for dim in dims]


def _fits(value: ir.Value, shape: Shape) -> bool:
    dims = _dims(value)
    return value.shape is None or (
        len(dims) == len(shape)
        and all(dim == size for dim, size in zip(dims, shape, strict=True) if isinstance(dim, int))
    )


def _describe(value: ir.Value) -> str:
    if value.shape is None:
        return "of unknown rank"
    return "[" + ", ".join("?" if dim is None else str(dim) for dim in _dims(value)) + "]"


def _set_shape(
    value: ir.Value, shape: Shape, named_sizes: dict[str, int], diagnostics: Diagnostics
) -> None:
    if not _fits(value, shape):
        raise InputError(
            f"Input '{value.name}' is {_describe(value)}, so it cannot be {format_shape(shape)}. "
            "Only dynamic dimensions can be set; export the model again to change the others."
        )
    for dim, size in zip(_dims(value), shape, strict=False):
        if isinstance(dim, str):
            named_sizes.setdefault(dim, size)
    if not _is_fixed(value):
        message = f"Input '{value.name}' {_describe(value)} is fixed to {format_shape(shape)}."
        diagnostics.rewrote("fixed_shape", value.name, message)
    value.shape = ir.Shape(shape)


def _set_constant(value: ir.Value, data: Any) -> None:
    assert value.dtype is not None
    try:
        given = np.asarray(data)
        with np.errstate(all="ignore"):
            array = given.astype(value.dtype.numpy())
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"--const {value.name}: {data!r} is not a tensor of numbers.") from error
    if given.dtype.kind in "OU" or (array.dtype.kind in "biu" and not np.array_equal(array, given)):
        raise InputError(f"--const {value.name}: {data!r} does not fit the type {array.dtype}.")
    shape = static_shape(value) if _is_fixed(value) else None
    if array.ndim == 0 and (shape is not None or len(_dims(value)) == 1):
        array = np.full((1,) if shape is None else shape, array)
    elif shape is not None and array.ndim == 1 and array.size == np.prod(shape):
        array = array.reshape(shape)
    if not _fits(value, array.shape):
        raise InputError(
            f"--const {value.name}: the input is {_describe(value)}, "
            f"but the value is {format_shape(array.shape)}."
        )
    value.const_value = ir.Tensor(array, name=value.name)
    value.shape = ir.Shape(array.shape)


def _default_shape(model: ir.Model, value: ir.Value, named_sizes: dict[str, int]) -> Shape | None:
    """From dimensions of the same name in other inputs, or from Ultralytics' metadata."""
    dims = [named_sizes.get(dim) if isinstance(dim, str) else dim for dim in _dims(value)]
    if len(dims) == 4 and len(model.graph.inputs) == 1 and "imgsz" in model.metadata_props:
        try:
            size = ast.literal_eval(model.metadata_props["imgsz"])
            height, width = (size, size) if isinstance(size, int) else map(int, size)
            batch = int(model.metadata_props.get("batch", 1))
        except (ValueError, SyntaxError, TypeError):
            return None
        dims = [
            dim or default for dim, default in zip(dims, (batch, None, height, width), strict=True)
        ]
    known = tuple(dim for dim in dims if dim is not None and dim > 0)
    return known if len(known) == len(dims) else None


def _missing_shapes_message(values: list[ir.Value], named_sizes: dict[str, int]) -> str:
    flags = []
    for value in values:
        dims = [named_sizes.get(dim) if isinstance(dim, str) else dim for dim in _dims(value)]
        example = format_shape(dim or 1 for dim in dims) if dims else "1x3x640x640"
        flags.append("--shape " + shlex.quote(f"{value.name}:{example}"))
    listed = "; ".join(f"'{value.name}' is {_describe(value)}" for value in values)
    return f"Dynamic inputs need a shape: {listed}. Add, with your own sizes: {' '.join(flags)}"
