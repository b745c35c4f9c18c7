"""Operators outside the layers, which each target computes in its own way."""

import numpy as np
import pytest

import harness
from models.network import Network
from tests.support import check_build, save


def assorted():
    net = Network()
    x = net.input("x", net.random.standard_normal((2, 5, 300), np.float32))
    values, indices = net.ops("TopK", [x, [7]], 2)
    tied = net.op("Round", x)
    lowest, places = net.ops("TopK", [tied, [3]], 2, axis=1, largest=0)
    volume = net.op("Reshape", x, [2, 5, 5, 6, 10])
    weights = net.random.random((5, 2, 2, 2, 3), np.float32)
    results = [
        *(values, indices, lowest, places),
        net.op("GatherElements", x, net.op("Sub", indices, 300), axis=2),
        net.op("Gather", x, net.op("Neg", places), axis=1),
        net.op("ScatterElements", x, net.op("Sub", indices, 300), values, axis=2, reduction="add"),
        net.op("ScatterND", x, [[1, 3], [0, -1]], net.op("ReduceMax", x, axes=[1], keepdims=0)),
        net.op("CumSum", x, np.array(2), reverse=1, exclusive=1),
        net.op("ArgMax", tied, axis=2),
        net.op("ReduceSum", x),
        net.op("ReduceMax", x, axes=[1]),
        net.op("LogSoftmax", x, axis=1),
        net.op("InstanceNormalization", x, *net.random.random((2, 5), np.float32)),
        net.op("Einsum", x, x, equation="bik,bjk->bij"),
        net.op("Mod", indices, -7),
        net.op("Clip", x, -0.5, 0.5),
        net.op("Pad", x, [0, 1, 2, 0, 0, 3], mode="reflect"),
        net.op("Slice", x, [250], [10], [2], [-7]),
        net.op("Resize", x, None, [1.0, 1.0, 0.3], mode="linear"),
        net.op("Conv", x, net.random.random((4, 5, 3), np.float32), strides=[2]),
        net.op("ConvTranspose", volume, weights, strides=[2, 1, 2]),
    ]
    return net.model({f"y{index}": result for index, result in enumerate(results)})


@pytest.mark.parametrize("target", ["cpu", "cuda", "trt"])
def test_assorted_operators(tmp_path, target):
    check_build(save(assorted(), tmp_path), tmp_path, target, tolerance=2e-4)


@pytest.mark.parametrize("target", ["cpu", "cuda", "trt"])
def test_folded_and_deformed_windows(tmp_path, target):
    window = "strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1]"
    text = f"""g (float[2,12,7,6] x, float[6,6,3,2] w, float[2,36,4,5] offsets, float[6] bias,
                 float[2,18,4,5] mask, float[2,18,20] columns) => (float[] y, float[] image) {{
        y = DeformConv<group=2, offset_group=3, {window}>(x, w, offsets, bias, mask)
        size = Constant<value_ints=[7, 6]>()  block = Constant<value_ints=[3, 2]>()
        image = Col2Im<{window}>(columns, size, block) }}"""
    check_build(save(text, tmp_path, opset=19), tmp_path, target)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_convolutions_of_volumes(tmp_path, target):
    net = Network()
    x = net.input("x", net.random.standard_normal((2, 8, 7, 6, 5), np.float32))
    cases = [
        ((16, 8, 3, 3, 3), {"pads": [1, 1, 1, 1, 1, 1]}),
        ((8, 1, 2, 3, 2), {"group": 8, "strides": [2, 1, 2], "pads": [0, 1, 0, 2, 0, 1]}),
        ((6, 4, 3, 1, 1), {"group": 2, "dilations": [2, 1, 1], "pads": [1, 0, 0, 2, 0, 0]}),
        ((5, 8, 1, 1, 1), {"strides": [3, 2, 2]}),
    ]
    results = [
        net.op("Conv", x, net.random.standard_normal(shape, np.float32) / 8, **settings)
        for shape, settings in cases
    ]
    model = net.model({f"y{index}": result for index, result in enumerate(results)})
    check_build(save(model, tmp_path), tmp_path, target)


def test_a_spectrogram_of_a_signal_as_pytorch_gives_it(tmp_path):
    text = """g (float[2,40] x, float[8] window) => (float[] y) <int64 hop = {4}, int64 n = {8}> {
        y = STFT(x, hop, window, n) }"""
    report = harness.compile(save(text, tmp_path), "cpu", tmp_path / "out")
    x, window = np.random.default_rng(0).random((2, 40), np.float32), np.hanning(8).astype("f4")
    (y,) = harness.load(report).run(None, {"x": x, "window": window})
    frames = np.lib.stride_tricks.sliding_window_view(x, 8, 1)[:, ::4]
    np.testing.assert_allclose(y[..., 0] + 1j * y[..., 1], np.fft.rfft(frames * window), atol=1e-5)


def test_what_cannot_compile_names_its_node(tmp_path):
    text = "g (float[2,2] x) => (float[2,2] y) { [mystery] y = com.example.Twist(x) }"
    with pytest.raises(
        harness.InputError, match=r"'mystery' \(com.example.Twist\).*custom operator"
    ):
        harness.compile(save(text, tmp_path), "cpu", tmp_path / "out")


def test_extremes_of_infinities(tmp_path):
    text = """g (float[2] x) => (float high, int64 place) {
        high = ReduceMax<keepdims=0>(x)  place = ArgMax<keepdims=0>(x) }"""
    check_build(save(text, tmp_path), tmp_path, "cpu", [{"x": np.float32([-np.inf] * 2)}])


def test_hardmax_of_a_row_that_is_all_masked(tmp_path):
    path = save("g (float[2,3] x) => (float[2,3] y) { y = Hardmax(x) }", tmp_path)
    check_build(path, tmp_path, "cpu", [{"x": np.float32([[-np.inf] * 3, [-np.inf, 2, 1]])}])


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("transform", ["half_pixel", "align_corners", "asymmetric"])
def test_resizing_a_long_axis_rounds_positions_as_onnxruntime_does(tmp_path, target, transform):
    """Past pixel 2,048, the last bit of a float32 position is 2e-4 of a pixel."""
    net = Network()
    x = net.input("x", net.random.standard_normal((1, 16, 3, 3000), np.float32))
    settings = {"mode": "linear", "coordinate_transformation_mode": transform}
    resized = net.op("Resize", x, None, None, [1, 16, 5, 2250], **settings)
    path = save(net.model({"y": net.conv(resized, 8)}), tmp_path)
    check_build(path, tmp_path, target, tolerance=5e-6)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_part_of_nested_concatenations_is_read_while_the_rest_is_written(tmp_path, target):
    net = Network()
    x = net.conv(net.input("x", net.random.standard_normal((1, 12, 10, 5), np.float32)), 64, 3)
    twice = net.op("Concat", x, x, axis=1)
    wider = net.op("Concat", twice, net.op("Neg", twice), axis=3)
    check_build(save(net.model({"y": net.conv(x, 15), "z": wider}), tmp_path), tmp_path, target)
