import numpy as np
import onnx
import onnx_ir as ir
import pytest

from harness import InputError
from harness.frontend import ort
from harness.frontend.passes.break_cycles import break_cycles
from harness.frontend.prepare import count_operators
from harness.ops.nodes import constant_of, static_shape
from harness.ops.random_state import RANDOM_STATE
from tests.support import assert_close, expected, parse, prepared, save

DYNAMIC = "g (float[N,3,H,W] images) => (float[N,3,H,W] y) { y = Relu(images) }"


def run(model, feeds):
    return ort.open_session(ir.to_proto(model), optimise=False).run(None, feeds)


def test_a_dynamic_input_prints_the_flag_to_add(tmp_path):
    with pytest.raises(InputError, match="--shape images:1x3x1x1"):
        prepared(save(DYNAMIC, tmp_path))


def test_ultralytics_metadata_sizes_the_input(tmp_path):
    model = parse(DYNAMIC)
    onnx.helper.set_model_props(model, {"imgsz": "[480, 640]", "batch": "2"})
    static, diagnostics = prepared(save(model, tmp_path))
    assert static_shape(static.graph.outputs[0]) == (2, 3, 480, 640)
    assert [rewrite.kind for rewrite in diagnostics.rewrites] == ["fixed_shape"]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [({"image": (1, 3, 8, 8)}, "Choose from: images"), ({"images": (1, 4, 8, 8)}, "cannot be")],
)
def test_a_wrong_shape_is_explained(tmp_path, shapes, message):
    with pytest.raises(InputError, match=message):
        prepared(save(DYNAMIC, tmp_path), shapes=shapes)


def test_parameters_and_constants_stop_being_inputs(tmp_path):
    text = """g (float[2] x, float[2] w = {2, 3}, float k) => (float[2] y) {
        s = Mul(w, k)  y = Mul(x, s) }"""
    model, _ = prepared(save(text, tmp_path), constants={"k": 10})
    assert [value.name for value in model.graph.inputs] == ["x"]
    assert count_operators(model) == {"Mul": 1}
    assert run(model, {"x": np.ones(2, np.float32)})[0].tolist() == [20, 30]


def test_shape_arithmetic_folds_inside_branches_too(tmp_path):
    text = """g (float[N,6] x, bool c) => (float[?,?] y)
        <int64[1] one = {1}, int64[1] rest = {-1}> {
        y = If(c) <
          then_branch = a () => (float[?,?] p) {
            s = Shape(x)  n = Gather(s, one)  t = Concat<axis=0>(n, rest)  p = Reshape(x, t) },
          else_branch = b () => (float[?,?] q) { q = Transpose(x) }> }"""
    path = save(text, tmp_path)
    model, _ = prepared(path, shapes={"x": (2, 6)})
    assert count_operators(model) == {"If": 1, "Reshape": 1, "Transpose": 1}
    for choice in (True, False):
        feeds = {"x": np.arange(12, dtype=np.float32).reshape(2, 6), "c": np.array(choice)}
        assert_close(run(model, feeds), expected(path, feeds))


def test_folding_leaves_random_quantised_and_huge_constants(tmp_path):
    text = """g (float[1] x) => (float[1] a, float[1] b, float[8192,8192] c)
        <int8[1] q = {3}, float s = {0.5}, int64[2] big = {8192, 8192}> {
        r = RandomUniform<shape=[1]>()  a = Add(x, r)
        w = DequantizeLinear(q, s)  b = Mul(x, w)
        e = Expand(s, big)  c = Add(x, e) }"""
    model, diagnostics = prepared(save(text, tmp_path))
    assert {"DequantizeLinear", "Expand"} <= count_operators(model).keys()
    assert model.graph.inputs[-1].name == RANDOM_STATE.name and model.graph.inputs[-1].uses()
    assert [finding.kind for finding in diagnostics.findings] == ["fold_limit"]


def test_a_range_of_mixed_types_is_mended(tmp_path):
    text = """g (float[3] x) => (float[3] y) <int64 a = {0}, float b = {3}, int64 c = {1}> {
        r = Range(a, b, c)  y = Add(x, r) }"""
    model, _ = prepared(save(text, tmp_path))
    assert run(model, {"x": np.zeros(3, np.float32)})[0].tolist() == [0, 1, 2]


def test_float64_constants_are_narrowed_only_at_the_end_of_their_chain(tmp_path):
    text = """g (float[1] x) => (float[1] y) <double[1] a = {16777217}, double[1] b = {16777216}> {
        d = Sub(a, b)  f = Cast<to=1>(d)  y = Add(x, f) }"""
    model, diagnostics = prepared(save(text, tmp_path))
    (weight,) = map(constant_of, model.graph.initializers.values())
    assert (weight.dtype, weight.tolist(), diagnostics.findings) == (np.float32, [1], [])


@pytest.mark.parametrize("opset", [9, 11])
def test_splits_become_slices(tmp_path, opset):
    text = """g (float[2,5] x) => (float[2,2] a, float[2,3] b) {
        a, b = Split<axis=1, split=[2, 3]>(x) }"""
    path, feeds = save(text, tmp_path, opset=opset), {"x": np.float32(np.arange(10).reshape(2, 5))}
    model, _ = prepared(path)
    break_cycles(model)
    assert "Split" not in count_operators(model)
    assert_close(run(model, feeds), expected(path, feeds))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"<html>", "web"),
    ],
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        prepared(tmp_path / "m.onnx")
