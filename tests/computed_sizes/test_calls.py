"""What a call with computed sizes costs, and how it fails."""

import numpy as np
import pytest

import harness
from harness import InputError
from harness.ops.checks import BadValueError
from models.network import Network
from tests.support import assert_close, check_build, expected, load, must_emulate, save

RANDOM = np.random.default_rng(0)
CHOSEN = """g (float[n,8] x, bool[n] on, int64[1] at, float[8,8] w) => (float[] y, float[] row) {
    rows = Compress<axis=0>(x, on)  y = MatMul(rows, w)  [pick] row = Gather(y, at) }"""


def built(text, folder, target="cpu", **options):
    return load(harness.compile(save(text, folder), target, folder / target, **options))


def chosen(length, count, at=0):
    x, w = (RANDOM.normal(size=(n, 8)).astype(np.float32) for n in (length, 8))
    return {"x": x, "on": np.arange(length) >= length - count, "at": np.int64([at]), "w": w}


@pytest.mark.parametrize("length", [40, (1, 300)])
def test_bounded_sizes_leave_one_graph_and_one_wait(tmp_path, length):
    path = save(CHOSEN, tmp_path)
    report = harness.compile(path, "cuda", tmp_path / "built", dims={"n": length})
    assert report.waits == []
    with load(report) as session:
        for count in (3, 40, 17, 1):
            before = dict(getattr(session.executor, "statistics", {}))
            feeds = chosen(40, count, -1)
            assert_close(session.run(None, feeds), expected(path, feeds))
        if must_emulate(report):
            after = session.executor.statistics
            assert [after[k] - before[k] for k in ("graph_launches", "synchronisations")] == [1, 1]
        with pytest.raises(BadValueError, match=r"'pick' .* out of range \(-2 to 1\)"):
            session.run(None, chosen(40, 2, 2))
        with pytest.raises(InputError, match="'pick'"):
            session.run(None, chosen(40, 0))
        assert_close(session.run(None, feeds), expected(path, feeds))


def test_a_large_result_comes_down_at_its_own_size(tmp_path):
    text = """g (float[700,1000] x, bool[700] on) => (float[] y) {
        rows = Compress<axis=0>(x, on)  y = Neg(rows) }"""
    x = RANDOM.random((700, 1000), np.float32)
    feeds = [{"x": x, "on": np.arange(700) < count} for count in (2, 0, 690)]
    assert not check_build(save(text, tmp_path), tmp_path, "cuda", feeds)[0].waits


def test_the_report_says_where_a_call_waits(tmp_path):
    text = """g (int64 n) => (int64[] y) <int64 zero = {0}, int64 one = {1}> {
        [count] y = Range(zero, n, one) }"""
    report = harness.compile(save(text, tmp_path), "cuda", tmp_path / "built")
    assert report.waits == ["count"]
    assert "a size has no bound. They wait for the GPU at count" in report.findings[-1].message


def test_outputs_and_errors_on_the_cpu(tmp_path):
    with built(CHOSEN, tmp_path, dims={"n": (1, 4000)}) as session:
        assert [spec.shape for spec in session.get_outputs()] == [(-1, 8), (1, 8)]
        kept = [(feeds := chosen(4000, n), session.run(None, feeds)) for n in (4000, 3000, 5, 4000)]
        for feeds, results in kept:  # A later call must leave an earlier result alone.
            assert_close(results, expected(tmp_path / "model.onnx", feeds))
        with pytest.raises(BadValueError, match=r"'pick' .* out of range \(-2 to 1\)"):
            session.run(None, chosen(9, 2, -3))
        into, feeds = np.empty((3, 8), np.float32), chosen(9, 3)
        assert session.run(["y"], feeds, out={"y": into})[0] is into
        assert_close([into], session.run(["y"], feeds))
        with pytest.raises(InputError, match="'y' is float32 3x8, and should be float32 4x8"):
            session.run(["y"], chosen(9, 4), out={"y": into})


def test_memory_is_limited(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CALL_MEMORY_MB", "8")
    text = "g (int64[2] shape) => (float[] y) { y = ConstantOfShape(shape) }"
    with built(text, tmp_path) as session:
        for shape, message in [
            ([3000, 1000], "over 8 MB .* raise HARNESS_CALL_MEMORY_MB"),
            ([2**40, 5], r"fewer than 2\^31 elements"),
            ([-1, 5], ">= 0"),
        ]:
            with pytest.raises(InputError, match=message):
                session.run(None, {"shape": np.int64(shape)})
        assert session.run(None, {"shape": np.int64([1000, 1000])})[0].shape == (1000, 1000)


@pytest.mark.slow
def test_a_long_loop_needs_no_stack_and_appends_in_constant_time(tmp_path):
    text = """g (int64 n, int64[1] x) => (int64[] total, int64[] grown, int64[] rows) {
        total, grown, rows = Loop(n, "", x, x)
            <body = l (int64 i, bool go, int64[1] sum, int64[] all)
            => (bool on, int64[1] more, int64[] longer, int64[1] row) {
            on = Identity(go)  more = Add(sum, i)  row = Neg(more)
            longer = Concat<axis=0>(all, more) }> }"""
    with built(text, tmp_path) as session:
        total, grown, rows = session.run(None, {"n": np.int64(200_000), "x": np.int64([0])})
    sums = np.arange(200_000).cumsum()
    assert_close([total, grown[1:], rows[:, 0]], [sums[-1:], sums, -sums], 0)


def test_a_branch_constrains_the_sizes_only_when_it_is_taken(tmp_path):
    text = """g (float[n] a, float[m] b, bool adds) => (float[] y) {
        y = If(adds) <then_branch = t () => (float[] p) { [sum] p = Add(a, b) },
            else_branch = e () => (float[] q) { q = Concat<axis=0>(a, b) }> }"""
    with built(text, tmp_path, dims={"n": (2, 9), "m": (2, 9)}) as session:
        a, b = np.float32([1, 2, 3]), np.float32([5, 6])
        assert session.run(None, {"a": a, "b": a, "adds": np.True_})[0].tolist() == [2, 4, 6]
        assert len(session.run(None, {"a": a, "b": b, "adds": np.False_})[0]) == 5
        with pytest.raises(InputError, match="'sum'"):
            session.run(None, {"a": a, "b": b, "adds": np.True_})


@pytest.mark.parametrize(
    ("op", "gates", "target", "attributes"),
    [
        ("LSTM", 4, "cpu", {"direction": "bidirectional"}),
        ("GRU", 3, "cpu", {"direction": "reverse", "linear_before_reset": 1}),
        ("RNN", 1, "cpu", {"direction": "bidirectional", "activations": ["Relu", "Tanh"]}),
        pytest.param("LSTM", 4, "cuda", {}, marks=pytest.mark.slow),
        pytest.param("GRU", 3, "trt", {}, marks=pytest.mark.slow),
    ],
)
def test_a_recurrence_takes_any_length(tmp_path, op, gates, target, attributes):
    net, ways = Network(), 1 + (attributes.get("direction") == "bidirectional")
    x, lengths = (
        net.input("x", np.ones((3, 2, 5), np.float32)),
        net.input("lengths", np.int32([3, 3])),
    )
    shapes = (ways, gates * 20, 5), (ways, gates * 20, 20), (ways, gates * 40), (ways, 2, 20)
    w, r, b, h = (net.random.standard_normal(shape, np.float32) / 5 for shape in shapes)
    results = net.ops(
        op, [x, w, r, b, lengths, h], 2 + (op == "LSTM"), hidden_size=20, **attributes
    )
    model = net.model(dict(zip("yhc", results, strict=False)))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "steps"
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    feeds = [
        {
            "x": RANDOM.normal(size=(n, 2, 5)).astype(np.float32),
            "lengths": np.int32([n, n // 2 + 1]),
        }
        for n in (1, 7, 1500 if target == "cpu" else 20)
    ]
    check_build(save(model, tmp_path), tmp_path, target, feeds, dims={"steps": (1, 2000)})
