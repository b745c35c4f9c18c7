"""ONNX bytes to an engine, and an engine to a callable: TensorRT 10, 11 and RTX alike."""
