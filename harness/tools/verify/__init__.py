"""Comparing a build with ONNX Runtime."""
