"""Peers on a GPU, from a static model's bytes. Each needs only its own library, and not ONNX."""

import importlib.util
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from harness.artifact import Manifest, TensorSpec
from harness.errors import MachineError
from harness.evaluate.results import Skipped
from harness.evaluate.runner import Runner
from harness.journal import log
from harness.machine import SWAP_ONNXRUNTIME, cache_folder, find_gpu
from harness.options import Feeds
from harness.runtime.device import Device
from harness.runtime.feeds import ordered_inputs
from harness.runtime.gpu import enqueue
from harness.runtime.replay import Replay
from harness.trt.build import build_engine
from harness.trt.engine import Engine, load_engine
from harness.trt.library import find_tensorrt

CUDA_PROVIDER, _TENSORRT_PROVIDER = "CUDAExecutionProvider", "TensorrtExecutionProvider"
Opener = Callable[[str], Runner]


def gpu_openers(model: Callable[[], bytes], manifest: Manifest) -> dict[str, Opener]:
    suffix = " FP16" if manifest.precision == "fp16" else ""
    return {
        f"ONNX Runtime CUDA{suffix}": partial(_provider, CUDA_PROVIDER, model, manifest),
        f"ONNX Runtime TensorRT{suffix}": partial(_provider, _TENSORRT_PROVIDER, model, manifest),
        f"TensorRT alone{suffix}": partial(_tensorrt_alone, model, manifest),
    }


def try_opening(name: str, opener: Opener) -> Runner | Skipped:
    log.info("Loading %s", name)
    try:
        return opener(name)
    except Exception as error:  # A peer fails in its own way, and must not stop the others.
        return Skipped(name, str(error))


def _require_gpu() -> None:
    if find_gpu() is None:
        raise MachineError("there is no GPU here")


def _provider(provider: str, model: Callable[[], bytes], manifest: Manifest, name: str) -> Runner:
    _require_gpu()
    if importlib.util.find_spec("onnxruntime") is None:
        raise MachineError("ONNX Runtime is not installed")
    import onnxruntime

    if provider not in onnxruntime.get_available_providers():
        raise MachineError(f"this ONNX Runtime has no {provider}. Run: {SWAP_ONNXRUNTIME}")
    onnxruntime.preload_dlls()
    providers: list[Any] = [(CUDA_PROVIDER, {"use_tf32": "0"})]
    if provider == _TENSORRT_PROVIDER:
        settings = {
            "trt_fp16_enable": manifest.precision == "fp16",
            "trt_timing_cache_enable": True,
            "trt_timing_cache_path": str(cache_folder("onnxruntime")),
        }
        providers.insert(0, (provider, settings))
    session = onnxruntime.InferenceSession(model(), providers=providers, enable_fallback=0)
    require_active(session, provider)
    last: dict[str, Feeds] = {}

    def run(feeds: Feeds) -> list[Any]:
        last["feeds"] = feeds
        return session.run(None, feeds)

    return Runner(name, run, _bound_timer(session, last, "cuda"))


def require_active(session: Any, provider: str) -> None:
    """A provider whose libraries do not load is dropped with a line in the log, and no error."""
    if provider not in session.get_providers():
        raise MachineError(
            f"{provider} did not start, so the model would fall back to "
            f"{session.get_providers()[0]}. `harness doctor` lists what is installed."
        )


def _bound_timer(session: Any, last: dict[str, Feeds], device: str) -> Callable[[], float]:
    """Wall time with the inputs and outputs left on the device."""
    import onnxruntime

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


def _tensorrt_alone(model: Callable[[], bytes], manifest: Manifest, name: str) -> Runner:
    _require_gpu()
    tensorrt, device, interface = find_tensorrt(), Device(), [*manifest.inputs, *manifest.outputs]
    plan = build_engine(tensorrt, model(), interface, device.gpu.capability)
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
