"""Relax to Relax: layouts, fusion and memory planning, shared by the CPU and CUDA."""

from harness.support import relax  # noqa: F401  It must be the first to import TVM.
