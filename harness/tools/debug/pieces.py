"""Parts of a model as models of their own, fed with what the whole gave them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from harness.frontend import ort
from harness.frontend.analysis.samples import sample_tensor
from harness.ops.graph import reads, remove_dead_nodes
from harness.ops.nodes import is_used, static_shape
from harness.ops.registry import op_of
from harness.support.options import Feeds


@dataclass(frozen=True)
class Piece:
    model: ir.Model
    feeds: Feeds

    @property
    def nodes(self) -> list[str]:
        return [str(node.name) for node in self.model.graph]

    @property
    def outputs(self) -> list[str]:
        return [str(value.name) for value in self.model.graph.outputs]


class Cutter:
    def __init__(self, whole: Piece) -> None:
        self.whole, self._values = whole, whole.feeds | _recorded(whole)
        varying = set(whole.model.graph.inputs)
        for node in whole.model.graph:
            if op_of(node) not in ("Shape", "Size") and varying.intersection(reads(node)):
                varying.update(node.outputs)
        self._varying = {value.name for value in varying}

    def cut(self, nodes: Sequence[str], outputs: Collection[str] = ()) -> Piece | None:
        """By default, its outputs are what the rest of the model reads, so that fusion within it
        stays as it was. None where it would need a value that is no tensor."""
        model = self.whole.model.clone()
        graph, names, feeds = model.graph, set(nodes), Feeds()
        inside = [node for node in graph if node.name in names]
        outside = [node for node in graph if node.name not in names]
        wanted = {*graph.outputs, *(value for node in outside for value in reads(node))}
        made = [value for node in inside for value in node.outputs]
        results = [v for v in made if (v.name in outputs if outputs else v in wanted)]
        read = dict.fromkeys(value for node in inside for value in reads(node))
        taken = [value for value in read if not value.is_initializer() and value not in set(made)]
        if not results or any(value.name not in self._values for value in taken):
            return None
        graph.outputs[:], graph.inputs[:] = results, []
        for value in taken:
            array, name = self._values[str(value.name)], value.name
            tensor = ir.Tensor(array, name=name)
            value.name = f"{name} (cut)"
            given = ir.val(name, tensor.dtype, ir.Shape(array.shape))
            value.replace_all_uses_with(given)
            if name in self._varying:
                graph.inputs.append(given)
                feeds[str(name)] = array
            else:
                given.const_value = tensor
                graph.register_initializer(given)
        remove_dead_nodes(model)
        for value in results:
            if (result := self._values.get(str(value.name))) is not None:
                value.dtype, value.shape = ir.Tensor(result).dtype, None
        return Piece(model, feeds)


def _recorded(whole: Piece) -> Feeds:
    """Every tensor. Where ONNX Runtime cannot run the model, seeded ones of the known shapes."""
    model = whole.model.clone()
    values = [value for node in model.graph for value in node.outputs if is_used(value)]
    model.graph.outputs[:] = values
    try:
        results = ort.open_session(model, optimise=False).run(None, whole.feeds)
    except ort.OrtError:
        shapes = ((value, static_shape(value)) for value in values if value.dtype is not None)
        return {str(v.name): sample_tensor(v, s, 0, 0) for v, s in shapes if s is not None}
    pairs = zip(values, results, strict=True)
    return {str(value.name): array for value, array in pairs if isinstance(array, np.ndarray)}
