"""Writing an ONNX graph while running it, so that random weights can be scaled to their inputs.

Unscaled, a deep random network gives the same output for every input, and any build would match.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from harness.frontend.ort import open_session

OPSET = 17
# Wider, and a deep random network grows each rounding error as no trained one does.
SPREAD = 0.5


@dataclass(frozen=True)
class Tensor:
    name: str
    sample: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sample.shape


class Network:
    def __init__(self, seed: int = 0) -> None:
        self.random = np.random.default_rng(seed)
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []
        self._inputs: list[Tensor] = []
        self._path = ""

    @contextmanager
    def scope(self, name: object) -> Iterator[None]:
        outer, self._path = self._path, f"{self._path}/{name}"
        yield
        self._path = outer

    def input(self, name: str, sample: np.ndarray) -> Tensor:
        self._inputs.append(Tensor(name, sample))
        return self._inputs[-1]

    def constant(self, value: Any) -> Tensor:
        array = np.asarray(value)
        is_python_float = array.dtype == np.float64 and not isinstance(value, np.ndarray)
        tensor = Tensor(
            f"weight{len(self._weights)}", array.astype(np.float32) if is_python_float else array
        )
        self._weights.append(numpy_helper.from_array(np.asarray(tensor.sample), tensor.name))
        return tensor

    def op(self, op: str, *operands: Any, **attributes: Any) -> Tensor:
        return self.ops(op, operands, 1, **attributes)[0]

    def ops(self, op: str, operands: Sequence[Any], count: int, **attributes: Any) -> list[Tensor]:
        """An operand is a tensor, a constant's value, or None for one that is left out."""
        tensors = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in operands]
        name = f"{self._path}/{op}_{len(self._nodes)}"
        outputs = [f"{name}_output_{index}" for index in range(count)]
        inputs = [x.name if x else "" for x in tensors]
        self._nodes.append(helper.make_node(op, inputs, outputs, name, **attributes))
        samples = _evaluate(self._nodes[-1], {x.name: np.asarray(x.sample) for x in tensors if x})
        return [Tensor(*pair) for pair in zip(outputs, samples, strict=True)]

    def layer(
        self, op: str, x: Tensor, shape: Sequence[int], spread: float = SPREAD, **attributes: Any
    ) -> Tensor:
        """A Conv, ConvTranspose or MatMul with a bias, whose results have the given spread."""
        weights = self.random.standard_normal(shape, np.float32)
        trial = helper.make_node(op, ["x", "w"], ["y"], **attributes)
        (result,) = _evaluate(trial, {"x": x.sample, "w": weights})
        weights *= np.float32(spread / result.std())
        channels = result.shape[-1 if op == "MatMul" else 1]
        bias = self.random.standard_normal(channels, np.float32) * np.float32(spread / 8)
        if op == "MatMul":
            return self.op("Add", self.op(op, x, weights), bias)
        return self.op(op, x, weights, bias, **attributes)

    def conv(
        self,
        x: Tensor,
        channels: int,
        size: int = 1,
        stride: int = 1,
        groups: int = 1,
        spread: float = SPREAD,
    ) -> Tensor:
        shape = (channels, x.shape[1] // groups, size, size)
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        return self.layer("Conv", x, shape, spread, group=groups, **window)

    def split(self, x: Tensor, sizes: Sequence[int], axis: int = 1) -> list[Tensor]:
        return self.ops("Split", [x, list(sizes)], len(sizes), axis=axis)

    def model(
        self, outputs: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
    ) -> onnx.ModelProto:
        names = {tensor.name: name for name, tensor in outputs.items()}
        for node in self._nodes:
            for wires in (node.input, node.output):
                wires[:] = [names.get(wire, wire) for wire in wires]
        inputs = [_describe(tensor.name, tensor.sample) for tensor in self._inputs]
        results = [_describe(name, tensor.sample) for name, tensor in outputs.items()]
        graph = helper.make_graph(self._nodes, "network", inputs, results, self._weights)
        model = _model_of(graph)
        helper.set_model_props(model, dict(metadata or {}))
        return model


def _describe(name: str, sample: np.ndarray) -> onnx.ValueInfoProto:
    dtype = helper.np_dtype_to_tensor_dtype(sample.dtype)
    return helper.make_tensor_value_info(name, dtype, sample.shape)


def _model_of(graph: onnx.GraphProto) -> onnx.ModelProto:
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8)


def _evaluate(node: onnx.NodeProto, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
    inputs = [_describe(name, array) for name, array in feeds.items()]
    outputs = list(map(helper.make_empty_tensor_value_info, node.output))
    model = _model_of(helper.make_graph([node], "node", inputs, outputs))
    return open_session(model, optimise=False).run(None, feeds)
