"""Bad values where inputs and results stay on the GPU, or on the emulator's stand-in for one."""

import sys

import numpy as np
import pytest

from harness.artifact.store import Artifact
from harness.emulator.device import EmulatedDevice
from harness.ops.checks import BadValueError
from harness.runtime.device import Device
from harness.runtime.model import Model
from harness.runtime.session import Session
from harness.support.machine import find_gpu

# `next` can be fed back as `at`. Each step adds one, and divides by the distance to 2.
MODEL = """g (int64[1] at) => (int64[1] next, int64[1] y)
    <int64[4] table = {1, 2, 3, 4}, int64 two = {2}> {
    [step] next = Gather(table, at)  distance = Sub(at, two)  [divide] y = Div(next, distance) }"""


class OnDevice:
    """As another framework's tensor, which takes the consumer's stream."""

    def __init__(self, tensor):
        self._tensor, self.__dlpack_device__ = tensor, tensor.__dlpack_device__

    def __dlpack__(self, stream):
        return self._tensor.__dlpack__()


def main(artifact):
    device = Device() if find_gpu() else EmulatedDevice()
    session = Session(artifact, Model.load(artifact, device))

    def after(at):
        return {"at": OnDevice(session.run("next", {"at": np.int64([at])}, on_device=True)[0])}

    one, two, four = after(0), after(1), after(3)
    for on_device in (False, True):
        with pytest.raises(BadValueError, match=r"'step'.* 4,"):
            session.run(None, four, on_device=on_device)
        with pytest.raises(BadValueError, match="'divide'"):
            session.run(None, two, on_device=on_device)
    before = None if find_gpu() else device.statistics()
    assert session.run(None, one) == [2, -2]
    for name in ("graph_launches", "synchronisations") if before else ():
        assert device.statistics()[name] == before[name] + 1


if __name__ == "__main__":
    main(Artifact.open(sys.argv[1]))
