"""ONNX's own node tests, on each route."""
