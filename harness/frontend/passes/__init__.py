"""Rewrites of an ONNX model, one a file. Each changes the model in place."""
