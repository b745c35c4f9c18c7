"""The other ways to run a model on this machine."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx_ir as ir
import onnxruntime

from harness.artifact import Manifest, TensorSpec
from harness.errors import HarnessError, MachineError
from harness.evaluate.reference import Reference
from harness.evaluate.runner import Runner
from harness.graph import ort, source
from harness.graph.prepare import prepare
from harness.journal import Journal, log
from harness.machine import SWAP_ONNXRUNTIME, cache_folder, find_gpu
from harness.options import Feeds, ModelOptions
from harness.runtime.device import Device
from harness.runtime.feeds import ordered_inputs
from harness.runtime.gpu import enqueue
from harness.runtime.replay import Replay
from harness.trt.build import build_engine
from harness.trt.engine import Engine, load_engine
from harness.trt.library import find_tensorrt

CPU_PEER = "ONNX Runtime CPU"
_FAILURES: tuple[type[Exception], ...] = (HarnessError, *ort.FAILURES)
_CUDA, _TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str


def open_peers(reference: Reference, manifest: Manifest, threads: int) -> list[Runner | Skipped]:
    """GPU peers get the artifact's precision; the CPU one always has the original model."""
    suffix = " FP16" if manifest.precision == "fp16" else ""
    openers: dict[str, Callable[[str], Runner]] = {
        CPU_PEER: lambda name: reference.runner(name, reference.open(threads=threads, spin=True)),
        f"ONNX Runtime CUDA{suffix}": partial(_provider, _CUDA, reference, manifest),
        f"ONNX Runtime TensorRT{suffix}": partial(_provider, _TENSORRT, reference, manifest),
        f"TensorRT alone{suffix}": partial(_tensorrt_alone, reference, manifest),
    }
    peers: list[Runner | Skipped] = []
    for name, open_peer in openers.items():
        log.info("Loading %s", name)
        try:
            peers.append(open_peer(name))
        except _FAILURES as error:
            peers.append(Skipped(name, str(error)))
    return peers


def can_only_use_the_cpu() -> bool:
    return _CUDA not in onnxruntime.get_available_providers()


def _require_gpu() -> None:
    if find_gpu() is None:
        raise MachineError("there is no GPU here")


def _static_model(reference: Reference, manifest: Manifest) -> Any:
    """The same static graph, casts and all, so that only the back ends differ."""
    model, shapes = source.load(reference.path), {spec.name: spec.shape for spec in manifest.inputs}
    options = ModelOptions(shapes, reference.constants, reference.outputs, manifest.precision)
    prepare(model, options, Journal())
    return ir.to_proto(model)


def _provider(provider: str, reference: Reference, manifest: Manifest, name: str) -> Runner:
    _require_gpu()
    if provider not in onnxruntime.get_available_providers():
        raise MachineError(f"this ONNX Runtime has no {provider}. Run: {SWAP_ONNXRUNTIME}")
    onnxruntime.preload_dlls()
    providers: list[Any] = [(_CUDA, {"use_tf32": "0"})]
    if provider == _TENSORRT:
        settings = {
            "trt_fp16_enable": manifest.precision == "fp16",
            "trt_timing_cache_enable": True,
            "trt_timing_cache_path": str(cache_folder("onnxruntime")),
        }
        providers.insert(0, (_TENSORRT, settings))
    session = ort.open_session(_static_model(reference, manifest), providers=providers)
    require_active(session, provider)
    runner, last = reference.runner(name, session), dict[str, Feeds]()

    def run(feeds: Feeds) -> list[Any]:
        last["feeds"] = feeds
        return runner.run(feeds)

    return replace(runner, run=run, gpu_milliseconds=_bound_timer(session, last, "cuda"))


def require_active(session: Any, provider: str) -> None:
    """A provider whose libraries do not load is dropped with a line in the log, and no error."""
    if provider not in session.get_providers():
        raise MachineError(
            f"{provider} did not start, so the model would fall back to "
            f"{session.get_providers()[0]}. `harness doctor` lists what is installed."
        )


def _bound_timer(session: Any, last: dict[str, Feeds], device: str) -> Callable[[], float]:
    """Wall time with the inputs and outputs left on the device."""
    binding, resident = session.io_binding(), list[Any]()

    def timer() -> float:
        if not resident:
            for name, array in last["feeds"].items():
                resident.append(onnxruntime.OrtValue.ortvalue_from_numpy(array, device))
                binding.bind_ortvalue_input(name, resident[-1])
            for output in session.get_outputs():
                binding.bind_output(output.name, device)
        start = time.perf_counter()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return (time.perf_counter() - start) * 1e3

    return timer


def _tensorrt_alone(reference: Reference, manifest: Manifest, name: str) -> Runner:
    _require_gpu()
    device, tensorrt = Device(), find_tensorrt()
    model, interface = _static_model(reference, manifest), [*manifest.inputs, *manifest.outputs]
    plan = build_engine(tensorrt, model.SerializeToString(), interface, device.gpu.capability)
    engine = load_engine(tensorrt, plan, interface)
    return engine_runner(name, engine, device, manifest.inputs, manifest.outputs)


def engine_runner(
    name: str, engine: Engine, device: Device, inputs: list[TensorSpec], outputs: list[TensorSpec]
) -> Runner:
    """One engine in a CUDA graph, as trtexec runs it."""
    replay = Replay(device, inputs, outputs)
    results, stream = list(map(replay.tensor, outputs)), replay.stream

    def work(tensors: list[Any]) -> list[Any]:
        enqueue(engine, stream, *tensors, *results)
        return results

    replay.record(work)
    everything = list(range(len(outputs)))
    return Runner(
        name,
        lambda feeds: replay.run(ordered_inputs(inputs, feeds), everything, on_device=False),
        replay.gpu_milliseconds,
    )
