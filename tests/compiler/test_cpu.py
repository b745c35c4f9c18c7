import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness.compiler.cpu.target import CPUS
from harness.machine import cpu_features
from models.network import Network
from tests.compiler.networks import networks
from tests.support import check_build, save

RUNNABLE = [cpu.name for cpu in CPUS.values() if cpu_features() >= set(cpu.features)]


@settings(max_examples=20)
@given(networks(), st.sampled_from(RUNNABLE[::-1]))
def test_random_networks(tmp_path_factory, model, arch):
    folder = tmp_path_factory.mktemp("network")
    check_build(save(model, folder), folder, "cpu", arch=arch, tolerance=2e-4)


@pytest.mark.parametrize("arch", RUNNABLE)
def test_fp16(small_model, tmp_path, arch):
    check_build(small_model, tmp_path, "cpu", precision="fp16", arch=arch, tolerance=2e-2)


def test_vectorised_functions_are_accurate_over_the_whole_range(tmp_path):
    sizes = np.geomspace(1e-20, 200, 2000)
    x = np.float32([*sizes, *-sizes, 0, 88.7, -103, np.inf, -np.inf, np.nan])
    text = f"""g (float[{x.size}] x) => (float[N] a, float[N] b, float[N] c, float[N] d) {{
        a = Exp(x)  b = Sigmoid(x)  c = Tanh(x)  d = Erf(x) }}"""
    built = harness.compile(save(text, tmp_path), "cpu", tmp_path / "out")
    wide = x.astype(float)
    with np.errstate(over="ignore"):
        erf = np.vectorize(math.erf)
        exact = map(np.float32, (np.exp(wide), 1 / (1 + np.exp(-wide)), np.tanh(wide), erf(wide)))
        for got, wanted in zip(harness.load(built).run(None, {"x": x}), exact, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=2e-6, atol=2e-38)


def test_a_norm_keeps_its_digits_under_a_large_offset(tmp_path):
    text = """g (float[2,4] x) => (float[2,4] y) <float[4] w = {1,1,1,1}> {
        y = LayerNormalization(x, w) }"""
    x = np.float32([[10000, 10001, 10002, 10003]] * 2)
    session = harness.load(harness.compile(save(text, tmp_path), "cpu", tmp_path / "out"))
    wanted = (np.arange(4) - 1.5) / np.sqrt(1.25)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], [wanted] * 2, atol=1e-4)


def test_rows_of_any_length(tmp_path):
    net = Network()
    outputs = {}
    for length in (1, 2, 3, 5, 17, 31, 4099):
        x = net.input(f"x{length}", np.ones((2, length), np.float32))
        outputs[f"softmax{length}"] = net.op("Softmax", x)
        outputs[f"norm{length}"] = net.op("LayerNormalization", x, x.sample[0] * 2, epsilon=0.1)
    check_build(save(net.model(outputs), tmp_path), tmp_path, "cpu")


@pytest.mark.parametrize("channels", [1, 3, 20])
def test_comparisons_behind_a_layer(tmp_path, channels):
    net = Network()
    x = net.conv(net.input("x", net.random.random((1, 2, 4, 4), np.float32)), channels)
    pooled = net.op("MaxPool", x, kernel_shape=[2, 2])
    outputs = {"elu": net.op("Elu", pooled), "prelu": net.op("PRelu", net.conv(x, channels), [0.3])}
    check_build(save(net.model(outputs), tmp_path), tmp_path, "cpu")
