"""Kernels for the CPU, vectorised over channels and threaded over rows."""

from harness.support import relax  # noqa: F401  It must be the first to import TVM.
