"""Running on a GPU: kernels and engines take turns on one stream, with no wait between them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from harness.artifact import FOLLOWS, SYNCHRONISE, Artifact
from harness.runtime.branches import Branches
from harness.runtime.device import Device
from harness.runtime.replay import Replay
from harness.runtime.vm import CUDA, Loaded, VirtualMachine, require_runnable
from harness.trt.engine import Engine


def open_on_gpu(artifact: Artifact, device: Device, loaded: Loaded | None = None) -> Replay:
    require_runnable(artifact)
    with device.selected():
        return _open(artifact, device, {} if loaded is None else loaded)


def _open(artifact: Artifact, device: Device, loaded: Loaded) -> Replay:
    manifest = artifact.manifest
    checked = {check.input for check in manifest.checks if check.input}
    replay = Replay(device, manifest.inputs, manifest.library_outputs, checked)
    functions: dict[str, Callable[..., Any]] = {
        region.symbol: partial(enqueue, device.engine(artifact, region), replay.stream)
        for region in manifest.regions
    }
    functions[SYNCHRONISE] = partial(device.cuda.call, "StreamSynchronize", replay.stream)
    functions[FOLLOWS] = Branches(device.cuda, replay.stream)
    if manifest.kernels:
        image = device.kernel_image(artifact, manifest.kernels)
        functions["tvm_callback_cuda_compile"] = lambda *source: image
    machine = VirtualMachine(artifact, (CUDA, device.index), loaded, functions)
    replay.record(machine, manifest.capture_obstacle)
    return replay


def enqueue(engine: Engine, stream: int, *tensors: Any) -> None:
    engine.enqueue([tensor.data_ptr() for tensor in tensors], stream)
