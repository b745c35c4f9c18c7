"""Seeded random graphs, compiled and compared with ONNX Runtime. See docs/random-graphs.md."""
