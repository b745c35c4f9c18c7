"""Questions about an ONNX model. None changes it."""
