"""The original model under ONNX Runtime, taking and giving what an artifact does."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from harness.arrays import read_arrays
from harness.artifact import Artifact, TensorSpec
from harness.errors import InputError
from harness.evaluate.runner import Runner
from harness.graph import ort, source
from harness.graph.analysis.quantisation import output_steps
from harness.graph.analysis.ranking import ranked_outputs
from harness.graph.analysis.samples import sample_tensor
from harness.graph.edit import all_nodes
from harness.graph.passes.select_outputs import select_outputs
from harness.journal import Journal
from harness.options import Feeds
from harness.sources import locate

_LARGEST_SETTING = 8  # Smaller tensors may decide a shape, as Resize's scales do.


@dataclass(frozen=True)
class Reference:
    path: Path
    inputs: Sequence[TensorSpec]
    outputs: Sequence[str]
    constants: Feeds = field(default_factory=dict)
    warnings: Sequence[str] = ()
    may_tidy: bool = True
    rewriting: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, artifact: Artifact, model: str | None = None) -> "Reference":
        manifest, warnings = artifact.manifest, []
        recorded = artifact.build_record.get("source", {}).get("path")
        if model is None and not (recorded and Path(recorded).is_file()):
            raise InputError(
                f"The model behind {artifact.folder} is not at {recorded or 'any recorded path'}. "
                "Name it with --model."
            )
        path = locate(model or recorded)
        if not artifact.has_source(path):
            if model is None:
                raise InputError(
                    f"{path} has changed since {artifact.folder} was built. Compile it again, or "
                    "name the model to compare with by --model."
                )
            warnings.append(f"{path} is not the file that the artifact was built from.")
        constants = read_arrays(artifact.folder / manifest.constants) if manifest.constants else {}
        outputs = [spec.name for spec in manifest.outputs]
        rewriting = artifact.build_record.get("rewriting", {})
        return cls(path, manifest.inputs, outputs, constants, warnings, rewriting=rewriting)

    @cached_property
    def _model(self) -> ir.Model:
        return source.load(self.path)

    @cached_property
    def ranked(self) -> dict[str, set[int | None]]:
        return ranked_outputs(self._model, self.outputs)

    @cached_property
    def steps(self) -> dict[str, float | None]:
        return output_steps(self._model, self.outputs)

    def samples(self, count: int = 2) -> list[Feeds]:
        values = {value.name: value for value in self._model.graph.inputs}
        if unknown := [spec.name for spec in self.inputs if spec.name not in values]:
            raise InputError(f"{self.path} has no input named {', '.join(unknown)}.")
        return [
            {
                spec.name: sample_tensor(values[spec.name], spec.shape, seed, position)
                for position, spec in enumerate(self.inputs)
            }
            for seed in range(count)
        ]

    def open(self, **settings: Any) -> Any:
        """The file itself, unless --outputs cut the model within."""
        model: Any = self.path
        if [value.name for value in self._model.graph.outputs] != list(self.outputs):
            cut = source.load(self.path)
            select_outputs(cut, self.outputs, Journal())
            model = cut
        try:
            return ort.open_session(model, sizes=self._named_sizes(), **settings)
        except ort.FAILURES as error:
            if self.may_tidy:
                with suppress(*ort.FAILURES):
                    return ort.open_session(self._tidied(), sizes=self._named_sizes(), **settings)
            raise InputError(f"ONNX Runtime cannot load {self.path}: {error}") from error

    def _tidied(self) -> ir.Model:
        """Stale declarations or unsorted nodes can be all that ONNX Runtime minds."""
        model = source.load(self.path)
        select_outputs(model, self.outputs, Journal())
        for value in (value for node in all_nodes(model) for value in node.outputs):
            value.shape = value.type = None
        return model

    def nudged(self, random: np.random.Generator) -> Runner:
        """With its float32 weights and inputs changed in their last bit."""

        def nudge(array: np.ndarray) -> np.ndarray:
            if array.dtype != np.float32 or array.size <= _LARGEST_SETTING:
                return array
            return np.nextafter(array, array * random.choice([0, 2], array.shape).astype("f4"))

        model = self._tidied()
        for value in model.graph.initializers.values():
            if value.dtype == ir.DataType.FLOAT and value.const_value is not None:
                value.const_value = ir.Tensor(nudge(value.const_value.numpy()), name=value.name)
        plain = self.runner(session=ort.open_session(model, optimise=False))
        return Runner(plain.name, lambda feeds: plain.run({k: nudge(x) for k, x in feeds.items()}))

    def runner(self, name: str = "ONNX Runtime", session: Any = None) -> Runner:
        # Its integer kernels round otherwise than the model says, and may saturate.
        session = session or self.open(optimise=not self.steps)
        taken = {v.name for v in (*session.get_inputs(), *session.get_overridable_initializers())}

        def run(feeds: Feeds) -> list[np.ndarray]:
            given = {key: array for key, array in (feeds | self.constants).items() if key in taken}
            try:
                return session.run(list(self.outputs), given)
            except ort.FAILURES as error:
                raise InputError(
                    f"{name} cannot run {self.path} on these inputs: {error}. "
                    "Give real ones with --inputs."
                ) from error

        return Runner(name, run)

    def _named_sizes(self) -> dict[str, int]:
        """Peers get static shapes too. A name that stands for two sizes is left alone."""
        shapes, sizes = {spec.name: spec.shape for spec in self.inputs}, set()
        for value in self._model.graph.inputs:
            for dim, size in zip(value.shape or (), shapes.get(str(value.name), ()), strict=False):
                if not isinstance(dim, int) and dim.value:
                    sizes.add((dim.value, size))
        names = [name for name, _ in sizes]
        return {name: size for name, size in sizes if names.count(name) == 1}
