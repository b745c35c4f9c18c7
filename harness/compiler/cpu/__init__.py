"""Kernels for the CPU, vectorised over channels and threaded over rows."""
