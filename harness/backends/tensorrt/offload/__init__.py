"""Choosing what runs on TensorRT, and turning it into engines."""

from harness.support import relax  # noqa: F401  It must be the first to import TVM.
