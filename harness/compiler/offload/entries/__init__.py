"""Each module adds a family of operators to the table."""

from harness.compiler.offload.entries import (  # noqa: F401
    elementwise,
    layers,
    movement,
    quantisation,
    reductions,
)
