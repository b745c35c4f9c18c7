"""The node tests of the installed onnx that have types which compile."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from harness.ops.dtypes import DTYPES

# Bodies of functions repeat their operator's test, and the other two are random.
_LEFT_OUT = ("_expanded", "training_dropout", "bernoulli")
_TYPES = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)) for name in DTYPES}


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]

    @property
    def op(self) -> str:
        return self.model.graph.node[-1].op_type


def load_cases() -> list[Case]:
    def arrays(items: Any) -> list[np.ndarray]:
        return [
            onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
            for x in items
        ]

    with warnings.catch_warnings(action="ignore"):
        tests: list[Any] = load_model_tests(kind="node")
    return [
        Case(test.name, test.model, *map(arrays, test.data_sets[0]))
        for test in tests
        if not any(word in test.name for word in _LEFT_OUT)
        and all(
            v.type.tensor_type.elem_type in _TYPES
            for v in (*test.model.graph.input, *test.model.graph.output)
        )
    ]
