"""What is known of each operator, in one registry. Running an artifact uses this package too, so
only `graph`, `shapes`, `builder` and `decompositions` may import ONNX."""

from harness.ops import activations, standard  # noqa: F401  They fill the registry.
