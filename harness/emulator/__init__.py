"""Runs a GPU artifact on the CPU: the same library and runtime code, over a stand-in for CUDA."""
