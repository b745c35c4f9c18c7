"""ONNX's backend interface, over the cpu target: `harness.backend.prepare(model).run(inputs)`."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from harness import api
from harness.errors import InputError
from harness.frontend import source
from harness.frontend.analysis.shape_inputs import shape_determining_inputs
from harness.runtime.session import Session

_MOST_BUILDS = 16


class PreparedModel(base.BackendRep):
    """It builds once for each set of shapes, and of inputs that decide a shape or an attribute."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="harness-")
        self._path = Path(self._folder.name, "model.onnx")
        onnx.save(model, self._path)
        loaded = source.load(self._path)
        self._names = [str(v.name) for v in loaded.graph.inputs if not v.is_initializer()]
        self.specialised_on = shape_determining_inputs(loaded)
        self._sessions: dict[tuple[Any, ...], Session] = {}

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(listed) != len(self._names):
                raise InputError(f"The model takes {len(self._names)} inputs, not {len(listed)}.")
            inputs = dict(zip(self._names, listed, strict=True))
        feeds = {name: np.asarray(tensor) for name, tensor in inputs.items()}
        constants = {name: feeds.pop(name) for name in sorted(self.specialised_on & feeds.keys())}
        shapes = {name: array.shape for name, array in feeds.items()}
        key = (*sorted(shapes.items()), *((x.shape, x.tobytes()) for x in constants.values()))
        if key not in self._sessions:
            if len(self._sessions) == _MOST_BUILDS:
                self._sessions.pop(next(iter(self._sessions))).close()
            built = api.compile(
                self._path,
                "cpu",
                self._path.with_name("built"),
                shapes=shapes,
                constants=constants,
                cache=False,
            )
            self._sessions[key] = api.load(built)
        session = self._sessions[key]
        names = [spec.name for spec in session.get_outputs()]
        return base.namedtupledict("Outputs", names)(*session.run(None, feeds))


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise InputError(f"This backend runs on the CPU, not on {device}.")
        return PreparedModel(model)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        helper, feeds = onnx.helper, dict(zip(filter(None, node.input), inputs, strict=True))
        typed = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(
            helper.make_graph([node], "node", typed, outputs), opset_imports=[opset]
        )
        return cls.prepare(model, device).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"


prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
supports_device, is_compatible = Backend.supports_device, Backend.is_compatible
