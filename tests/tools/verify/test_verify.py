"""Measured limits: right builds pass, and faults planted in their outputs fail.

ONNX Runtime or numpy stands in for each build, so nothing here is compiled.
"""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from harness.emulator.fp16 import round_every_half
from harness.frontend import ort, source
from harness.frontend.unsigned import make_unsigned
from harness.ops.nodes import spec_of
from harness.tools.verify.reference import Reference
from harness.tools.verify.run import verify
from harness.tools.verify.runner import Runner
from harness.tools.verify.tolerance import Tolerance
from models.network import Network
from tests.support import prepared, save


def reference_of(path, **rewriting):
    graph = source.load(path).graph
    names = [value.name for value in graph.outputs]
    return Reference(path, list(map(spec_of, graph.inputs)), names, rewriting=rewriting)


def stand_in(path, precision="fp32", **options):
    """The build's casts with true rounding. In FP32 it lacks the reference's optimisations."""
    model, _ = prepared(path, precision=precision, **options)
    round_every_half(model)
    session = ort.open_session(model, optimise=False)
    return lambda feeds: session.run(None, feeds)


def checked(run, reference, precision="fp32", fault=lambda y: None, samples=(), **tolerance):
    def faulty(feeds):
        first, *others = run(feeds)
        fault(first := first.copy())
        return [first, *others]

    return verify(Runner("build", faulty), reference, Tolerance(precision, **tolerance), samples)


def silu(net, x):
    return net.op("Mul", x, net.op("Sigmoid", x))


def backbone(net):
    x = net.input("x", net.random.random((1, 3, 64, 64), np.float32))
    for stride in (2, 2, 1, 1):
        x = silu(net, net.conv(x, 32, 3, stride, spread=1))
    return x


def detector(net):
    """As in YOLO: boxes in pixels beside scores, most of which are tiny."""
    x = backbone(net)
    sides = net.op("Reshape", net.conv(x, 4, spread=1), [1, 4, 256])
    anchors = net.random.random((1, 4, 256), np.float32) * 20
    boxes = net.op("Mul", net.op("Add", sides, anchors), 32.0)
    logits = net.op("Sub", net.op("Reshape", net.conv(x, 20, spread=2), [1, 20, 256]), 7.0)
    return net.op("Concat", boxes, net.op("Sigmoid", logits), axis=1)


def classifier(net):
    pooled = net.op("Flatten", net.op("GlobalAveragePool", backbone(net)))
    return net.op("Softmax", net.layer("MatMul", pooled, (32, 100), spread=3))


def encoder(net):
    ids = net.input("ids", net.random.integers(500, size=(1, 24)))
    x = net.op("Gather", net.random.standard_normal((500, 64), np.float32), ids)
    for _ in range(3):
        q, k, v = (net.layer("MatMul", x, (64, 64)) for _ in range(3))
        weights = net.op("Softmax", net.op("MatMul", q, net.op("Transpose", k, perm=[0, 2, 1])))
        x = net.op("Add", x, net.op("MatMul", weights, v))
        hidden = net.op("Relu", net.layer("MatMul", x, (64, 128)))
        x = net.op("Add", x, net.layer("MatMul", hidden, (128, 64)))
        x = net.op("LayerNormalization", x, np.ones(64, np.float32))
    return x


def put(place, change):
    return lambda y: y.__setitem__(place, change(y[place].copy()))


BOXES, SCORES = np.s_[0, :4], np.s_[0, 4:]
FAULTS = {
    detector: {
        "small scores zeroed": put(SCORES, lambda y: y * (y > 1e-4)),
        "all scores zeroed": put(SCORES, lambda y: 0),
        "classes reversed": put(SCORES, lambda y: y[::-1]),
        "every box 1.5 px off": put(BOXES, lambda y: y + 1.5),
        "one side 0.5 px off": put(np.s_[0, 2], lambda y: y + 0.5),
        "the last anchor lost": put(np.s_[0, 4:, -1], lambda y: 0),
    },
    classifier: {
        "small scores zeroed": put(0, lambda y: y * (y > 1e-4)),
        "classes reversed": put(0, lambda y: y[::-1]),
        "an unlikely class doubled": put(0, lambda y: y * (1 + (y == np.sort(y)[60]))),
        "another temperature": put(0, lambda y: y**1.05 / np.sum(y**1.05)),
    },
    encoder: {
        "a token zeroed": put(np.s_[0, 7], lambda y: 0),
        "two tokens swapped": put(np.s_[0, 3:5], lambda y: y[::-1]),
        "a channel zeroed": put(np.s_[0, :, 63], lambda y: 0),
        "a bias": put(0, lambda y: y + 0.03),
        "a scale": put(0, lambda y: y * 1.04),
    },
}


@pytest.mark.parametrize("rounding", ["fp32", "fp16", "fp16 sums", "int8"])
@pytest.mark.parametrize("network", FAULTS)
def test_a_right_build_passes_and_planted_faults_fail(tmp_path, network, rounding):
    net, precision = Network(), "fp16" if "fp16" in rounding else "fp32"
    path = save(net.model({"y": network(net)}), tmp_path)
    if rounding == "int8":
        quantization.quantize_dynamic(path, path, op_types_to_quantize=["MatMul"])
    run, reference = stand_in(path, precision), reference_of(path)
    if rounding == "int8":  # Its fused kernels round otherwise. Signed ones would also saturate.
        make_unsigned(model := reference.load())
        run = reference.runner(session=ort.open_session(model, optimise=True)).run
    sums = {"fp16_sums": rounding == "fp16 sums"}
    result = checked(run, reference, precision, **sums)
    assert result.passed and result.outputs[0].tolerance_used < 0.5 and not result.warnings
    missed = [
        name
        for name, fault in FAULTS[network].items()
        if checked(run, reference, precision, fault, **sums).passed
    ]
    assert not missed


def summed_in_order(x, weights, dtype, step):
    """As a kernel that rounds its accumulator after every `step` terms."""
    x, weights = (array.astype(dtype).astype(np.float32) for array in (x, weights))
    total = np.zeros((len(x), weights.shape[1]), dtype)
    for k in range(0, len(weights), step):
        total = (total + x[:, k : k + step] @ weights[k : k + step]).astype(dtype)
    return total.astype(np.float32)


@pytest.mark.parametrize("mean", [0, 1])
@pytest.mark.parametrize(("precision", "terms", "step"), [("fp16", 4096, 16), ("fp32", 30000, 1)])
def test_long_sums_in_another_order_pass(tmp_path, precision, terms, step, mean):
    net = Network()
    weights = net.random.normal(mean, size=(terms, 32)).astype(np.float32) / 8
    x = net.input("x", np.zeros((16, terms), np.float32))
    reference = reference_of(save(net.model({"y": net.op("MatMul", x, weights)}), tmp_path))
    dtype = np.float16 if precision == "fp16" else np.float32

    def run(feeds):
        return [summed_in_order(feeds["x"], weights, dtype, step)]

    assert checked(run, reference, precision, fp16_sums=True).passed
    assert checked(run, reference, precision).passed == (precision == "fp32")


def test_the_noise_comes_from_the_reference_and_not_from_the_build(tmp_path):
    net = Network()
    path = save(net.model({"y": encoder(net)}), tmp_path)
    in_fp16 = stand_in(path, "fp16")
    assert not checked(in_fp16, reference_of(path), "fp32").passed
    kept = reference_of(path, keep_fp32=["Gather", "MatMul", "Add", "Relu", "Transpose"])
    assert not checked(in_fp16, kept, "fp16").passed


def test_cancellation_in_fp32_is_measured(tmp_path):
    text = """g (float[256] x) => (float[256] y) <float big = {4096}, float s = {1.1}> {
        a = Add(x, big)  b = Mul(a, s)  c = Mul(big, s)  y = Sub(b, c) }"""
    reference = reference_of(save(text, tmp_path))
    assert checked(lambda feeds: [feeds["x"] * np.float32(1.1)], reference).passed


def test_a_model_that_is_fp16_itself(tmp_path):
    text = """g (float16[64,8] x) => (float16[64,8] y) {
        a = Exp(x)  b = Mul(a, a)  c = Sub(b, a)  y = Sin(c) }"""
    path = save(text, tmp_path)
    assert checked(stand_in(path), reference_of(path)).passed
    assert not checked(
        stand_in(path), reference_of(path), fault=put(..., lambda y: y + 0.02)
    ).passed


def test_an_overflow_is_no_noise(tmp_path):
    text = "g (float[64] x) => (float[64] y) { square = Mul(x, x)  y = Reciprocal(square) }"
    path, large = save(text, tmp_path), [{"x": np.linspace(1, 400, 64, dtype=np.float32)}]
    result = checked(stand_in(path, "fp16"), reference_of(path), "fp16", samples=large)
    assert not result.passed and "'Mul_0' (Mul) reaches 1.6e+05" in str(result.warnings)
    right = stand_in(path, "fp16", samples=large)
    assert checked(right, reference_of(path), "fp16", samples=large).passed


def test_noise_that_hides_faults_is_named(tmp_path):
    text = (
        """g (float[512] x) => (float[512] y) <float c = {600}> { a = Add(x, c)  y = Sub(a, c) }"""
    )
    run, reference = stand_in(path := save(text, tmp_path), "fp16"), reference_of(path)
    result = checked(run, reference, "fp16")
    assert result.passed and "a match proves little" in str(result.warnings)
    assert not checked(run, reference, "fp16", put(..., lambda y: 0)).passed


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_rows_that_change_places_are_no_noise(tmp_path, precision):
    net = Network()
    x = net.input("x", net.random.random((4000, 8), np.float32))
    scores = net.op("Add", net.op("ReduceMean", x, axes=[1], keepdims=0), 100.0)
    best, rows = net.ops("TopK", [scores, [300]], 2)
    boxes = net.op("Gather", net.op("Mul", x, 640.0), rows)
    path = save(net.model({"boxes": boxes, "scores": best}), tmp_path)
    run, reference = stand_in(path, precision), reference_of(path)
    assert checked(run, reference, precision).passed
    assert not checked(run, reference, precision, put(..., lambda y: y + 1.5)).passed


def test_labels_may_flip_as_often_as_rounding_flips_them(tmp_path):
    net = Network()
    path = save(net.model({"y": net.op("ArgMax", net.conv(backbone(net), 50), axis=1)}), tmp_path)
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 8
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 8
    run, reference = stand_in(path := save(model, tmp_path), "fp16"), reference_of(path)
    result = checked(run, reference, "fp16")
    assert result.passed and result.outputs[0].max_error > 0
    assert not checked(run, reference, "fp16", put(np.s_[..., 0], lambda y: 0)).passed


def test_rounding_reaches_into_loops(tmp_path):
    text = """g (float[256] x) => (float[256] y) <int64 n = {5000}, float step = {0.1}> {
        zero = Sub(x, x)
        y = Loop(n, , zero) <body = b (int64 i, bool c, float[256] s) => (bool d, float[256] t) {
            d = Identity(c)  t = Add(s, x) }> }"""
    reference = reference_of(save(text, tmp_path))
    assert checked(lambda feeds: [feeds["x"] * 5000], reference).passed
