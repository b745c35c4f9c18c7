from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import harness
from harness import CheckError, InputError
from harness.backends.tensorrt.offload import table
from harness.backends.tensorrt.offload.entries import reductions
from tests.support import check_build, save

LARGE_TOP_K = """g (float[1,5000] x) => (float[1,4000] y) <int64[1] k = {4000}> {
    a = Sigmoid(x)  b = Mul(a, x)  [pick] v, i = TopK(b, k)  y = Tanh(v) }"""


def test_a_transformer_block_and_a_detector_tail_are_one_engine(tmp_path):
    text = """g (int64[1,6] ids, bool[1,6] mask, float[1,6,4] x)
        => (float[1,6,4] y, int64[1,2,4] where, float[1,4,4] padded)
        <float[2,4] table = {1,2,3,4,5,6,7,9}, float[4] w = {1,2,3,4}, float low = {-9},
         int64[1] last = {2}, int64[1] k = {2}, int64[6] pads = {0,1,0,0,1,0}> {
        e = Gather(table, ids)  s = Add(e, x)  n = LayerNormalization(s, w, w)
        m = Unsqueeze(mask, last)  h = Where(m, n, low)  t = Transpose<perm=[0,2,1]>(h)
        a = MatMul(x, t)  p = Softmax(a)  o = MatMul(p, x)  g = Erf(o)  y = HardSwish(g)
        v, where = TopK<axis=1>(x, k)  picked = GatherElements<axis=1>(y, where)
        f = Cast<to=1>(where)  z = Add(picked, f)  padded = Pad(z, pads) }"""
    report, _ = check_build(save(text, tmp_path), tmp_path, "trt", require_full=True)
    (region,) = report.regions
    assert (report.fallback, report.offloaded_flops_share) == ([], 1)
    assert Path(report.artifact, region.engine).stat().st_size > 1000
    onnx.checker.check_model(Path(report.artifact, region.onnx), full_check=True)


def test_run_time_float64_stays_off_tensorrt_and_keeps_its_digits(tmp_path):
    text = """g (float[4] x) => (float[4] y) <double big = {1e10}> {
        r = Relu(x)  d = Cast<to=11>(r)  [up] a = Add(d, big)  b = Sub(a, big)
        f = Cast<to=1>(b)  y = Tanh(f) }"""
    path = save(text, tmp_path)
    report, _ = check_build(path, tmp_path, "trt")
    assert "float64" in next(item.reason for item in report.fallback if item.node == "up")
    assert "up" in [f.node for f in report.findings if f.kind == "runtime_float64"]
    with pytest.raises(CheckError, match="--strict"):
        harness.compile(path, "trt", dry_run=True, strict=True)


def test_the_table_knows_tensorrts_limits(tmp_path):
    path = save(LARGE_TOP_K, tmp_path)
    report = harness.compile(path, "trt", tmp_path / "out", dry_run=True)
    assert [(item.node, item.op) for item in report.fallback] == [("pick", "TopK")]
    assert (report.artifact, (tmp_path / "out").exists()) == (None, False)
    with pytest.raises(CheckError, match=r"pick \(TopK\).*3840"):
        harness.compile(path, "trt", tmp_path / "out", require_full=True)
    assert not (tmp_path / "out").exists()


def test_a_node_that_parses_but_does_not_build_goes_back_to_tvm(tmp_path, monkeypatch):
    monkeypatch.setattr(reductions, "_LARGEST_K", 10**6)
    report, _ = check_build(save(LARGE_TOP_K, tmp_path), tmp_path, "trt")
    (fallback,) = report.fallback
    assert fallback.node == "pick" and fallback.reason.startswith("TensorRT refuses it")
    assert [bool(region.engine) for region in report.regions] == [True, True]


def test_nodes_that_do_not_parse_go_back_to_tvm(tmp_path, monkeypatch):
    unknown = replace(table.TABLE["relax.tanh"], export=lambda g, call: g.node("Det", *call.args))
    monkeypatch.setitem(table.TABLE, "relax.tanh", unknown)
    text = """g (float[2,2] x) => (float[2,2] y) {
        a = Relu(x)  [first] b = Tanh(a)  c = Mul(b, x)  [second] y = Tanh(c) }"""
    report, _ = check_build(save(text, tmp_path), tmp_path, "trt")
    assert [item.node for item in report.fallback] == ["first", "second"]


@pytest.mark.parametrize("name", ["Tanh", "middle", "relax.tanh"])
def test_exclusion_by_operator_or_node(tmp_path, name):
    text = "g (float[4] x) => (float[4] y) { a = Relu(x)  [middle] b = Tanh(a)  y = Exp(b) }"
    path = save(text, tmp_path)
    report = harness.compile(path, "trt", exclude=[name], dry_run=True)
    assert (len(report.regions), [item.node for item in report.fallback]) == (2, ["middle"])
    with pytest.raises(InputError, match="Nearest"):
        harness.compile(path, "trt", exclude=[name + "x"], dry_run=True)


def test_a_region_that_only_moves_data_gets_no_engine(tmp_path):
    text = "g (float[2,3] x) => (float[3,2] y) { t = Transpose(x)  y = Tanh(t) }"
    report = harness.compile(save(text, tmp_path), "trt", exclude=["Tanh"], dry_run=True)
    assert report.regions == [] and "only moves data" in report.fallback[0].reason


@pytest.mark.parametrize("target", ["cpu", "cuda", "trt"])
def test_outputs_that_are_inputs_constants_or_twins(tmp_path, target):
    text = """g (float[3] x, float[2] unused) => (float[3] x, float[3] a, float[3] b, float[2] c) {
        a = Relu(x)  b = Identity(a)  c = Constant<value = float[2] {1, 2}>() }"""
    check_build(save(text, tmp_path), tmp_path, target)


def test_work_inside_branches_is_offloaded_and_the_lost_graph_is_reported(tmp_path):
    text = """g (float[4] x) => (float[4] y) <float zero = {0}> {
        s = ReduceSum<keepdims=0>(x)  c = Greater(s, zero)
        y = If(c) <then_branch = a () => (float[4] p) { p = Exp(x) },
                   else_branch = b () => (float[4] q) { q = Tanh(x) }> }"""
    feeds = [{"x": np.full(4, sign, np.float32)} for sign in (1, -1, 1)]
    report, session = check_build(save(text, tmp_path), tmp_path, "trt", feeds)
    assert len(report.regions) == 3
    assert "no_cuda_graph" in [finding.kind for finding in report.findings]
    assert session.executor.statistics["captures"] == 0
