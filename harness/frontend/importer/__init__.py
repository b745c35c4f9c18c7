"""ONNX to Relax, node by node, remembering which node each binding came from."""

from harness.support import relax  # noqa: F401  It must be the first to import TVM.

# isort: split
from harness.frontend.importer import (  # noqa: F401  Each adds to the table of converters.
    einsum,
    elementwise,
    indexing,
    layers,
    movement,
    norms,
    quantisation,
    recurrent,
    reductions,
    resize,
    sampling,
    signal,
    stock,
)
from harness.frontend.importer.walk import Imported, Origin, import_model

__all__ = ["Imported", "Origin", "import_model"]
