import os

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings

import harness
from harness.support.machine import find_gpu
from models.network import Network
from tests.support import ROOT, save

settings.register_profile(
    "seeded",
    phases=[Phase.generate],  # Shrinking would compile hundreds of models.
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ["XDG_CACHE_HOME"] = str(ROOT / "build" / "test-cache")
os.environ["HARNESS_NO_CACHE"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and find_gpu() is None:
        pytest.skip("there is no NVIDIA GPU here")


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """Two convolutions around a Resize, with two outputs."""
    net = Network()
    x = net.input("x", net.random.random((1, 3, 8, 8), np.float32))
    features = net.op("Relu", net.conv(x, 8, 3))
    doubled = net.op("Resize", features, None, [1.0, 1.0, 2.0, 2.0])
    scores = net.op("Softmax", net.conv(doubled, 4, 3, spread=2), axis=1)
    model = net.model({"scores": scores, "features": features})
    return save(model, tmp_path_factory.mktemp("small"), "small.onnx")


@pytest.fixture(scope="session")
def cpu_artifact(small_model):
    return harness.compile(small_model, "cpu", small_model.parent / "cpu").artifact


@pytest.fixture(scope="session")
def trt_artifact(small_model):
    return harness.compile(small_model, "trt", small_model.parent / "trt").artifact


@pytest.fixture(scope="session")
def mixed_artifact(small_model):
    folder = small_model.parent / "mixed"
    return harness.compile(small_model, "trt", folder, exclude=["Resize"]).artifact
