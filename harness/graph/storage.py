"""Writing a model, with its weights in a file of their own where they are large."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

# Protobuf stops at 2 GB, and copies a model twice on the way there.
LARGEST_INLINE_BYTES = 256 << 20
_SMALLEST_EXTERNAL_BYTES, _ALIGNMENT = 4096, 4096


def _tensors(model: ir.Model) -> dict[ir.Value, ir.TensorProtocol]:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return {value: value.const_value for value in values if value.const_value is not None}


def is_large(model: ir.Model) -> bool:
    return sum(tensor.nbytes for tensor in _tensors(model).values()) > LARGEST_INLINE_BYTES


def data_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def write(model: ir.Model, path: Path) -> None:
    """A large model's weights go to `data_file(path)`, one at a time."""
    tensors = _tensors(model) if is_large(model) else {}
    try:
        if tensors:
            _point_to_copies(tensors, data_file(path))
        onnx.save(ir.to_proto(model), path, format="protobuf")
    finally:
        for value, tensor in tensors.items():
            value.const_value = tensor


def _point_to_copies(tensors: dict[ir.Value, ir.TensorProtocol], path: Path) -> None:
    with path.open("wb") as file:
        for value, tensor in tensors.items():
            if tensor.nbytes >= _SMALLEST_EXTERNAL_BYTES and tensor.dtype != ir.DataType.STRING:
                offset = file.seek(-file.tell() % _ALIGNMENT, 1)
                is_packed = tensor.dtype.bitwidth < 8
                array = np.ascontiguousarray(tensor.numpy())
                file.write(tensor.tobytes() if is_packed else array.reshape(-1).view(np.uint8).data)
                value.const_value = ir.ExternalTensor(
                    *(path.name, offset, tensor.nbytes, tensor.dtype),
                    shape=ir.Shape(tensor.shape.numpy()),
                    name=str(value.name),
                )
