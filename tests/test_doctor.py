import pytest

from harness.support.machine import Gpu
from harness.tools import doctor


def part(name):
    return next(part for part in doctor.diagnose().parts if part.name == name)


def test_every_target_builds_here():
    assert [(t.target, t.build) for t in doctor.diagnose().targets] == [
        ("trt", True),
        ("cuda", True),
        ("cpu", True),
    ]


def test_two_onnxruntimes_clash(monkeypatch):
    monkeypatch.setattr(doctor, "installed_version", lambda name: "1.32.0")
    assert not part("ONNX Runtime").ok
    assert "pip uninstall -y onnxruntime onnxruntime-gpu" in part("ONNX Runtime").detail


def test_each_lack_comes_with_its_mend_and_its_cost(monkeypatch):
    monkeypatch.setattr("cuda.pathfinder.find_nvidia_header_directory", lambda name: None)
    monkeypatch.setattr(doctor, "find_gpu", lambda: Gpu("mock", 89, 11))
    assert "pip install 'relax-harness[cuda]'" in part("CUDA").detail
    assert "driver 525" in part("GPU").detail
    assert [target.build for target in doctor.diagnose().targets] == [False, False, True]


@pytest.mark.parametrize(("capability", "runs"), [(89, True), (90, False), (87, False)])
def test_tensorrt_rtx_runs_only_on_the_gpus_that_it_lists(monkeypatch, capability, runs):
    monkeypatch.setenv("HARNESS_TENSORRT", "tensorrt_rtx")
    monkeypatch.setattr(doctor, "find_gpu", lambda: Gpu("mock", capability, 13))
    assert [target.run for target in doctor.diagnose().targets] == [runs, True, True]
    assert ("needs standard TensorRT" in part("TensorRT on this GPU").detail) != runs
