"""Writing a model, with its weights in a file of their own where they are large."""

from pathlib import Path

import onnx_ir as ir

# Protobuf stops at 2 GB, and copies a model twice on the way there.
LARGEST_INLINE_BYTES = 256 << 20
_PAGE = 4096


def is_large(model: ir.Model) -> bool:
    tensors = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
    return sum(tensor.nbytes for tensor in tensors if tensor is not None) > LARGEST_INLINE_BYTES


def data_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def write(model: ir.Model, path: Path) -> None:
    """A large model's weights go to `data_file(path)`, aligned so that they can be mapped."""
    data = data_file(path).name if is_large(model) else None
    ir.save(model, path, "protobuf", data, _PAGE, alignment=_PAGE, align_threshold=0)
