"""Programs that hold a GPU session in their own process: on a GPU, or else on the emulator."""

import gc
import sys

import numpy as np

from harness.artifact.store import Artifact
from harness.emulator.device import EmulatedDevice
from harness.ops.dtypes import TensorSpec
from harness.runtime import cudart
from harness.runtime.device import Device
from harness.runtime.feeds import array_at
from harness.runtime.gpu import open_on_gpu
from harness.runtime.session import Session
from harness.support.machine import find_gpu

SIZE = 100_000  # Of the model's input and output. It computes y = -x.


def _feeds(value):
    return {"x": np.full(SIZE, value, np.float32)}


def _count_calls(device):
    calls, call = [], device.cuda.call
    device.cuda.call = lambda name, *arguments: (calls.append(name), call(name, *arguments))[1]
    return calls


def _start_reading(device, tensor, stream):
    """As a consumer's kernel would: the copy is only queued."""
    size = TensorSpec("", "float32", (SIZE,)).nbytes
    host = device.cuda.create("MallocHost", size)
    device.cuda.call("MemcpyAsync", host, tensor.data_ptr(), size, cudart.TO_HOST, stream)
    return array_at(host, "float32", (SIZE,))


def the_current_device_is_kept(artifact):
    device = EmulatedDevice()
    device.library.emulator_set_device_count(2)
    device.cuda.call("SetDevice", 1)
    for ends in ("closed", "collected"):
        session = Session(artifact, open_on_gpu(artifact, device))
        seen = [device.cuda.current_device()]
        results = [session.run(None, _feeds(1), on_device=True) for _ in range(5)]
        assert session.run(None, _feeds(2))[0][0] == -2
        session.executor.gpu_milliseconds()
        seen.append(device.cuda.current_device())
        if ends == "closed":
            session.close()
        del session, results
        gc.collect()
        assert [*seen, device.cuda.current_device()] == [1, 1, 1]


def dropped_results_are_reused_and_kept_ones_are_not(artifact):
    device = Device() if find_gpu() else EmulatedDevice()
    session = Session(artifact, open_on_gpu(artifact, device))
    kept = [session.run(None, _feeds(n), on_device=True)[0] for n in range(4)]
    on_host = [session.run(None, _feeds(n))[0][::2] for n in range(4)]
    exported = session.run(None, _feeds(9), on_device=True)[0].__dlpack__()
    session.run(None, _feeds(7), on_device=True)
    calls = _count_calls(device)
    addresses = {session.run(None, _feeds(7), on_device=True)[0].data_ptr() for _ in range(8)}
    assert (
        len(addresses) == len({session.run(None, _feeds(7))[0].ctypes.data for _ in range(8)}) == 1
    )
    assert not {"Malloc", "Free", "DeviceSynchronize"} & set(calls)
    session.close()

    import tvm_ffi

    kept.append(tvm_ffi.from_dlpack(exported))
    assert {(t.__dlpack_device__(), t.shape, str(t.dtype)) for t in kept} == {
        ((2, 0), (SIZE,), "float32")
    }
    copies = [_start_reading(device, tensor, None) for tensor in kept]
    device.cuda.call("DeviceSynchronize")
    assert [np.unique(copy).tolist() for copy in copies] == [[0], [-1], [-2], [-3], [-9]]
    assert [np.unique(result).tolist() for result in on_host] == [[0], [-1], [-2], [-3]]


def reuse_waits_for_the_consumer(artifact):
    device = Device() if find_gpu() else EmulatedDevice()
    session = Session(artifact, open_on_gpu(artifact, device))
    for stream in (None, device.cuda.create("StreamCreateWithFlags", cudart.NON_BLOCKING)):
        (result,) = session.run(None, _feeds(1), on_device=True)
        result.__dlpack__(stream=stream)
        address, copy = result.data_ptr(), _start_reading(device, result, stream)
        del result
        assert session.run(None, _feeds(2), on_device=True)[0].data_ptr() == address
        device.cuda.call("StreamSynchronize", stream)
        assert np.unique(copy).tolist() == [-1]


def results_go_to_pytorch_and_back(artifact):
    import torch

    session = Session(artifact, open_on_gpu(artifact, Device()))
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            x, sums = torch.ones(SIZE, device="cuda"), []
            for _ in range(50):
                y = torch.from_dlpack(session.run(None, {"x": x}, on_device=True)[0])
                x = 1 - y
                torch.cuda._sleep(1_000_000)  # The sum is still to come when y is dropped.
                sums.append(y.mean())
                del y
                session.run(None, _feeds(0), on_device=True)
            assert torch.stack(sums).round().tolist() == [-n for n in range(1, 51)]


if __name__ == "__main__":
    globals()[sys.argv[1]](Artifact.open(sys.argv[2]))
