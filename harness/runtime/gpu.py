"""Running on a GPU: kernels and engines take turns on one stream, with no wait between them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from harness.artifact.manifest import DEPENDS_ON, SYNCHRONISE
from harness.artifact.store import Artifact
from harness.backends.tensorrt.engine import Engine
from harness.runtime.dependencies import GraphDependencies
from harness.runtime.device import Device
from harness.runtime.graph_executor import CudaGraphExecutor
from harness.runtime.vm import CUDA, Loaded, VirtualMachine, require_runnable


def open_on_gpu(
    artifact: Artifact, device: Device, loaded: Loaded | None = None
) -> CudaGraphExecutor:
    require_runnable(artifact)
    with device.selected():
        return _open(artifact, device, {} if loaded is None else loaded)


def _open(artifact: Artifact, device: Device, loaded: Loaded) -> CudaGraphExecutor:
    manifest = artifact.manifest
    checked = {check.input for check in manifest.checks if check.input}
    executor = CudaGraphExecutor(device, manifest.inputs, manifest.library_outputs, checked)
    functions: dict[str, Callable[..., Any]] = {
        region.symbol: partial(enqueue, device.engine(artifact, region), executor.stream)
        for region in manifest.regions
    }
    functions[SYNCHRONISE] = partial(device.cuda.call, "StreamSynchronize", executor.stream)
    functions[DEPENDS_ON] = GraphDependencies(device.cuda, executor.stream)
    if manifest.kernels:
        image = device.kernel_image(artifact, manifest.kernels)
        functions["tvm_callback_cuda_compile"] = lambda *source: image
    machine = VirtualMachine(artifact, (CUDA, device.index), loaded, functions)
    executor.record(machine, manifest.capture_obstacle)
    return executor


def enqueue(engine: Engine, stream: int, *tensors: Any) -> None:
    engine.enqueue([tensor.data_ptr() for tensor in tensors], stream)
