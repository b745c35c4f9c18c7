"""ONNX to Relax, node by node, remembering which node each binding came from."""

from harness.support import relax  # noqa: F401  It must be the first to import TVM.

# isort: split

from harness.frontend.importer import (
    einsum,  # noqa: F401
    elementwise,  # noqa: F401
    indexing,  # noqa: F401
    layers,  # noqa: F401
    movement,  # noqa: F401
    norms,  # noqa: F401
    quantisation,  # noqa: F401
    recurrent,  # noqa: F401
    reductions,  # noqa: F401
    resize,  # noqa: F401
    sampling,  # noqa: F401
    signal,  # noqa: F401
    stock,  # noqa: F401
)
from harness.frontend.importer.walk import Imported, Origin, import_model

__all__ = ["Imported", "Origin", "import_model"]
