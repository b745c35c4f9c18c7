"""Each module adds a family of operators to the table."""

from harness.backends.tensorrt.offload.entries import (  # noqa: F401
    elementwise,
    layers,
    movement,
    quantisation,
    reductions,
)
