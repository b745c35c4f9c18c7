"""Choosing what runs on TensorRT, and turning it into engines."""
