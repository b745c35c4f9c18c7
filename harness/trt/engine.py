"""Loading a region's engine, and putting it on a stream."""

from collections.abc import Sequence
from typing import Any

from harness.artifact import Artifact, RegionSpec, TensorSpec, sha256
from harness.errors import InputError, MachineError
from harness.journal import log
from harness.machine import find_gpu
from harness.trt.build import build_engine, cache_file, keep_cache
from harness.trt.library import TensorRt, find_tensorrt, numpy_type


class Engine:
    """An execution context. Like TensorRT's own, it is for one thread at a time."""

    def __init__(
        self, context: Any, interface: Sequence[TensorSpec], owners: Sequence[Any] = ()
    ) -> None:
        self._context, self._names = context, [spec.name for spec in interface]
        self._owners = owners  # These must outlive the context.

    def enqueue(self, addresses: Sequence[int], stream: int) -> None:
        """Start the engine on the device memory of its inputs and outputs, and do not wait."""
        for name, address in zip(self._names, addresses, strict=True):
            if not self._context.set_tensor_address(name, address):
                raise MachineError(f"TensorRT refuses the address {address:#x} for '{name}'.")
        if not self._context.execute_async_v3(stream):
            raise MachineError("TensorRT could not start an engine. --verbose shows its log.")


def open_region(artifact: Artifact, region: RegionSpec, device: int) -> Engine:
    """The artifact's own engine where it suits this machine; otherwise one built here, once."""
    built_with = artifact.manifest.versions
    tensorrt = find_tensorrt(next((name for name in built_with if "tensorrt" in name), None))
    interface = [*region.inputs, *region.outputs]
    obstacle = _obstacle(artifact, region, tensorrt)
    if obstacle is None:
        try:
            plan = (artifact.folder / str(region.engine)).read_bytes()
            return load_engine(tensorrt, plan, interface, device)
        except InputError as error:
            obstacle = str(error)
    model = artifact.folder / region.onnx
    hashes = "".join(sha256(artifact.folder / name) for name in region.files)
    cached = cache_file(tensorrt, hashes.encode(), "plan", device)
    if cached.exists():
        try:
            return load_engine(tensorrt, cached.read_bytes(), interface, device)
        except InputError as error:
            obstacle = str(error)
    log.warning("Building the engine of %s, which can take minutes: %s", region.onnx, obstacle)
    gpu = find_gpu(device)
    plan = build_engine(tensorrt, model, interface, gpu.capability if gpu else None)
    keep_cache(cached, plan)
    return load_engine(tensorrt, plan, interface, device)


def _obstacle(artifact: Artifact, region: RegionSpec, tensorrt: TensorRt) -> str | None:
    if region.engine is None or not (artifact.folder / region.engine).is_file():
        return "the artifact holds none."
    if artifact.manifest.versions.get(tensorrt.flavour) != tensorrt.version:
        return f"the artifact's own was not built by {tensorrt}."
    recorded = artifact.build_record.get("engines", {}).get(region.engine)
    if recorded != sha256(artifact.folder / region.engine):
        return "the artifact's own does not match the hash in its build record."
    return None


def load_engine(
    tensorrt: TensorRt, plan: bytes, interface: Sequence[TensorSpec], device: int = 0
) -> Engine:
    with tensorrt.collecting_errors() as errors:
        runtime = tensorrt.api.Runtime(tensorrt.logger)
        engine = runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise InputError(f"{tensorrt} cannot load it on this GPU. {' '.join(errors)}")
        names = map(engine.get_tensor_name, range(engine.num_io_tensors))
        found = {
            TensorSpec(n, numpy_type(engine.get_tensor_dtype(n)), tuple(engine.get_tensor_shape(n)))
            for n in names
        }
        if found != set(interface):
            raise InputError("its inputs and outputs are not those of its region.")
        if tensorrt.is_rtx:
            context, owners = _context_with_kernel_cache(tensorrt, engine, plan, device)
        else:
            context, owners = engine.create_execution_context(), []
        if context is None:
            raise MachineError(f"{tensorrt} cannot start an engine: {' '.join(errors)}")
    return Engine(context, interface, [runtime, engine, *owners])


def _context_with_kernel_cache(
    tensorrt: TensorRt, engine: Any, plan: bytes, device: int
) -> tuple[Any, list[Any]]:
    """TensorRT-RTX compiles its kernels when a context is made."""
    file, config = cache_file(tensorrt, plan, "kernels", device), engine.create_runtime_config()
    kernels = config.create_runtime_cache()
    is_warm = file.exists() and kernels.deserialize(file.read_bytes())
    config.set_runtime_cache(kernels)
    context = engine.create_execution_context(config)
    if context is not None and not is_warm:
        keep_cache(file, kernels.serialize())
    return context, [config, kernels]
