"""The part of a model whose shapes depend on its data, computed in numpy behind the library."""

from harness.host import control, detection, elementwise, layers, movement, reductions  # noqa: F401
from harness.host.program import OPERATORS, Program

__all__ = ["OPERATORS", "Program"]
