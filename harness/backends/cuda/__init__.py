"""Kernels for NVIDIA GPUs, compiled by NVRTC with no GPU present."""

from harness.support import relax  # noqa: F401  It must be the first to import TVM.
