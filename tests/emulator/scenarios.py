"""Programs that use the stand-in GPU directly. Each needs a process of its own."""

import sys

import numpy as np
import onnx_ir as ir

from harness.artifact.store import Artifact
from harness.emulator.device import EmulatedDevice
from harness.emulator.engine import StandInContext
from harness.runtime.gpu import open_on_gpu
from harness.runtime.graph_executor import CudaGraphExecutor
from harness.runtime.session import Session
from harness.tools.bench.gpu_peers import engine_runner
from tests.support import assert_close, expected, random_feeds


def _recorded(device, artifact, work):
    executor = CudaGraphExecutor(device, artifact.manifest.inputs, artifact.manifest.inputs)
    executor.record(lambda inputs: work(executor, inputs))


def allocation_in_capture(device, artifact):
    _recorded(device, artifact, lambda executor, _: [executor.tensor(artifact.manifest.inputs[0])])


def sync_in_capture(device, artifact):
    _recorded(device, artifact, lambda executor, inputs: executor.synchronise() or inputs)


def _context(device, artifact):
    region = artifact.manifest.regions[0]
    executor = CudaGraphExecutor(device, [], [])
    context = StandInContext(artifact.folder / region.onnx, region, device.library)
    return context, executor.tensor(region.inputs[0]), executor


def misaligned_address(device, artifact):
    context, tensor, _ = _context(device, artifact)
    context.set_tensor_address("input0", tensor.data_ptr() + 64)


def unset_binding(device, artifact):
    context, tensor, executor = _context(device, artifact)
    context.set_tensor_address("input0", tensor.data_ptr())
    context.execute_async_v3(executor.stream)


def _model(artifact):
    return ir.to_proto(ir.load(artifact.build_record["source"]["path"]))


def one_call(device, artifact):
    session = Session(artifact, open_on_gpu(artifact, device))
    feeds = random_feeds(session.get_inputs())
    assert_close(session.run(None, feeds), expected(_model(artifact), feeds))


def missing_wait(device, artifact):
    session = Session(artifact, open_on_gpu(artifact, device))
    session.executor.synchronise = lambda: None
    feeds = random_feeds(session.get_inputs())
    assert_close(session.run(None, feeds), expected(_model(artifact), feeds))


def tensors_on_the_device(device, artifact):
    """The model's output has its input's shape, so it can be fed back."""
    session = Session(artifact, open_on_gpu(artifact, device))
    feeds = random_feeds(session.get_inputs())
    (on_device,) = session.run(None, feeds, on_device=True)

    class Producer:
        __dlpack_device__ = on_device.__dlpack_device__

        def __dlpack__(self, stream):
            assert stream == session.executor.stream
            return on_device.__dlpack__()

    (once,) = expected(_model(artifact), feeds)
    assert_close(session.run(None, {"x": Producer()}), expected(_model(artifact), {"x": once}))
    assert np.isnan(session.executor.gpu_milliseconds())


def an_engine_alone(device, artifact):
    (region,) = artifact.manifest.regions
    engine = device.engine(artifact, region)
    runner = engine_runner("alone", engine, device, region.inputs, region.outputs)
    feeds = random_feeds(region.inputs)
    assert_close(runner.run(feeds), expected(artifact.folder / region.onnx, feeds))


if __name__ == "__main__":
    emulated = EmulatedDevice()
    globals()[sys.argv[1]](emulated, Artifact.open(sys.argv[2]))
    emulated.raise_fault()
