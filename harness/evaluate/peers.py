"""The other ways to run a model on this machine."""

from functools import cache, partial

import onnx_ir as ir
import onnxruntime

from harness.artifact import Manifest
from harness.evaluate.gpu_peers import CUDA_PROVIDER, Opener, gpu_openers, try_opening
from harness.evaluate.reference import Reference
from harness.evaluate.results import Skipped
from harness.evaluate.runner import Runner
from harness.graph import source
from harness.graph.prepare import prepare
from harness.journal import Journal
from harness.options import ModelOptions


def open_peers(reference: Reference, manifest: Manifest, threads: int) -> list[Runner | Skipped]:
    """GPU peers get the artifact's precision; those on the CPU always have the original model."""

    def on_the_cpu(name: str) -> Runner:
        return reference.runner(name, reference.open(threads=threads, spin=True))

    openers: dict[str, Opener] = {"ONNX Runtime CPU": on_the_cpu}
    openers |= gpu_openers(cache(partial(static_model, reference, manifest)), manifest)
    return [try_opening(name, opener) for name, opener in openers.items()]


def can_only_use_the_cpu() -> bool:
    return CUDA_PROVIDER not in onnxruntime.get_available_providers()


def static_model(reference: Reference, manifest: Manifest) -> bytes:
    """The same static graph, casts and all, so that only the back ends differ."""
    model, shapes = source.load(reference.path), {spec.name: spec.shape for spec in manifest.inputs}
    options = ModelOptions(shapes, reference.constants, reference.outputs, manifest.precision)
    prepare(model, options, Journal())
    return ir.to_proto(model).SerializeToString()
