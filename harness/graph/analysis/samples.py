"""Seeded inputs that a model accepts, for when the user has given none."""

import numpy as np
import onnx_ir as ir

from harness.errors import InputError
from harness.graph.edit import attribute, constant_of, static_shape
from harness.options import Feeds, Shape, format_shape

_KEEP_VALUES = frozenset(
    "Cast Reshape Squeeze Unsqueeze Flatten Transpose Slice Expand Identity".split()
)


def sample_inputs(model: ir.Model, count: int = 2) -> list[Feeds]:
    return [
        {
            str(value.name): sample_tensor(value, _shape_of(value), seed, position)
            for position, value in enumerate(model.graph.inputs)
        }
        for seed in range(count)
    ]


def _shape_of(value: ir.Value) -> Shape:
    shape = static_shape(value)
    assert shape is not None, "inputs are fixed first"
    return shape


def sample_tensor(value: ir.Value, shape: Shape, seed: int, position: int) -> np.ndarray:
    """Floats in [0, 1); indices within the table that they index; otherwise zeros and ones."""
    assert value.dtype is not None
    random, dtype = np.random.default_rng([seed, position]), value.dtype.numpy()
    if value.dtype.is_floating_point():
        data = np.asarray(random.random(shape))
        if seed and len(shape) > 2:
            # Noise averages to the same grey each time, which pooled features cannot tell apart.
            data = (data + random.random(shape[:2] + (1,) * (len(shape) - 2))) / 2
        return data.astype(dtype)
    if rows := _table_rows(value):
        return np.asarray(random.integers(min(rows, np.iinfo(dtype).max), size=shape), dtype)
    if dtype in (np.uint8, np.int8):
        return np.asarray(random.integers(256, size=shape)).astype(dtype)
    if not shape or np.prod(shape) == 1:
        return np.full(shape, (seed + 1) % 2 if dtype == np.bool_ else 1, dtype)
    # Most likely a mask: a sequence, and then its padding.
    kept = max(1, shape[-1] * (3 - seed % 3) // 4)
    return np.broadcast_to(np.arange(shape[-1]) < kept, shape).astype(dtype)


def _table_rows(value: ir.Value) -> int | None:
    limits = []
    for node, index in value.uses():
        table = node.inputs[0]
        if node.op_type in ("Gather", "GatherElements") and index == 1 and table is not None:
            shape = table.shape if (data := constant_of(table)) is None else data.shape
            if shape and isinstance(rows := shape[attribute(node, "axis", 0)], int):
                limits.append(rows)
        elif node.op_type in _KEEP_VALUES and index == 0 and (rows := _table_rows(node.outputs[0])):
            limits.append(rows)
    return min(limits, default=None)


def checked_samples(model: ir.Model, samples: list[Feeds]) -> list[Feeds]:
    """The user's samples, reduced to the model's inputs and held to their shapes and types."""
    for sample in samples:
        for value in model.graph.inputs:
            assert value.dtype is not None
            array, wanted = sample.get(str(value.name)), (_shape_of(value), value.dtype.numpy())
            if array is None or (array.shape, array.dtype) != wanted:
                raise InputError(
                    f"--inputs must hold '{value.name}' as {wanted[1]} {format_shape(wanted[0])}."
                )
    names = [str(value.name) for value in model.graph.inputs]
    return [{name: sample[name] for name in names} for sample in samples]
