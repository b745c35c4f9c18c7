"""ONNX to ONNX: everything that is decided before TVM sees the model."""
