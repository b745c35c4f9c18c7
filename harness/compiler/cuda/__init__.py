"""Kernels for NVIDIA GPUs, compiled by NVRTC with no GPU present."""
