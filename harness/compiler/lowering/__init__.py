"""Graph rewrites between Relax operators and kernels, shared by the CPU and CUDA."""
