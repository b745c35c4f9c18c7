import csv
import subprocess
import sys

import numpy as np
import pytest

from harness import InputError
from harness.cli.printing.costs import write_csv
from harness.support.options import ModelOptions
from harness.tools.profile.run import profile
from tests.support import parse, save, shared_model

WEIGHTS = "<float[4,4] w = {1,0,0,0, 0,1,0,0, 0,0,1,0, 0,0,0,1}, int64 zero = {0}>"


def counted(text, folder, bounds=None, **sample):
    return profile(save(text, folder), ModelOptions(samples=[sample] * bool(sample)), bounds)


@pytest.mark.parametrize(
    ("name", "macs"),
    [("yolo11n-seg", 4_900_640_000), ("yolo-nas-s", 15_898_624_000), ("moe-dense", 46_338_304)],
)
def test_static_models(name, macs, tmp_path):
    result = profile(shared_model(name, tmp_path), ModelOptions())
    assert (result.macs, result.macs_range) == (macs, (macs, macs))
    assert sum(group.share for group in result.operators) == pytest.approx(1)


def test_guarded_experts_reach_up_to_the_dense_count(tmp_path):
    low, high = profile(shared_model("moe-if", tmp_path), ModelOptions()).macs_range
    assert 0 < low < high == 46_338_304


def test_a_two_stage_detector(tmp_path):
    path, image = (
        shared_model("maskrcnn-tiny", tmp_path),
        np.random.default_rng(0).random((3, 240, 320), np.float32),
    )
    exact = profile(path, ModelOptions(samples=[{"image": image}]))
    assert exact.macs_range == (638_611_040, 638_611_040)
    low, high = profile(path, ModelOptions()).macs_range
    assert low < exact.macs <= high


def test_each_count_of_a_small_network(small_model):
    first, relu, resize, _, softmax = profile(small_model, ModelOptions()).nodes
    assert (first.macs, first.other_flops, first.params) == (8 * 64 * 27, 8 * 64, 8 * 27 + 8)
    assert first.bytes == 4 * (3 * 64 + first.params + 8 * 64)
    assert (first.inputs[0], first.outputs) == ("1x3x8x8", ["1x8x8x8"])
    assert (relu.other_flops, resize.other_flops, softmax.macs) == (8 * 64, 0, 0)


TOP = f"""g (float[50,4] x, int64[1] k) => (float[K,4] y) {WEIGHTS} {{
    best, where = TopK<axis=0>(x, k)  y = MatMul(best, w) }}"""


@pytest.mark.parametrize(
    ("bounds", "rows"), [({}, 50), ({"k": 7}, 7), ({"K": 7}, 7), ({"best": 99}, 50)]
)
def test_a_computed_k(tmp_path, bounds, rows):
    assert counted(TOP, tmp_path, bounds).macs_range == (0, rows * 16)


def test_a_sample_is_exact_and_a_wrong_name_is_refused(tmp_path):
    assert counted(TOP, tmp_path, x=np.ones((50, 4), np.float32), k=np.int64([3])).macs_range == (
        48,
        48,
    )
    with pytest.raises(InputError, match="--bound"):
        counted(TOP, tmp_path, {"J": 7})


LOOP = f"""g (float[2,4] x, int64 n) => (float[2,4] y) {WEIGHTS} {{
    y = Loop<body = b (int64 i, bool go, float[2,4] a) => (bool on, float[2,4] z) {{
        on = Identity(go)  z = MatMul(a, w) }}>(n, , x) }}"""


def test_a_loop_with_no_bound_is_marked_and_never_zero(tmp_path):
    result = counted(LOOP, tmp_path)
    (row,) = [row for row in result.nodes if row.op == "MatMul"]
    assert (row.macs, row.note, result.macs_range) == (None, "no bound", (0, None))
    assert [finding.kind for finding in result.findings] == ["unbounded"]
    assert counted(LOOP, tmp_path, {"n": 100}).macs_range == (0, 3200)
    assert counted(LOOP, tmp_path, x=np.ones((2, 4), np.float32), n=np.array(5)).macs == 160


def test_a_size_that_falls_as_another_grows_gets_no_false_bound(tmp_path):
    text = f"""g (float[9] x, float[1,4] row) => (float[?,4] y)
    {WEIGHTS[:-1]}, int64[1] nine = {{9}}, int64[1] four = {{4}}> {{
        found = NonZero(x)  count = Shape<start=1>(found)  rest = Sub(nine, count)
        shape = Concat<axis=0>(rest, four)  rows = Expand(row, shape)  y = MatMul(rows, w) }}"""
    assert counted(text, tmp_path).macs_range == (0, None)


@pytest.mark.parametrize("op", ["acme.Warp", "Warp"])
@pytest.mark.parametrize("sample", [{}, {"x": np.ones((2, 4), np.float32)}])
def test_an_unknown_operator_does_not_stop_the_rest(tmp_path, op, sample):
    model = parse(
        f"""g (float[2,4] x) => (float[3,4] y) {WEIGHTS[:-1]}, float[3,4] b> {{
        a = MatMul(x, w)  b = {op}(a)  y = MatMul(b, w) }}"""
    )
    model.opset_import.add(domain="acme", version=1)
    result = counted(model, tmp_path, **sample)
    assert (result.unknown_operators, result.macs) == (["Warp"], 32 + 48)
    assert result.nodes[1].macs is None


def test_quantised_weights_count_in_the_module_of_their_layer(tmp_path):
    model = parse("""g (float[1,2] x) => (float[1,2] y)
        <int8[2,2] codes = {1,2,3,4}, float scale = {0.5}> {
        w = DequantizeLinear(codes, scale)  y = MatMul(x, w) }""")
    model.graph.node[1].name = "/head/MatMul"
    assert [(x.name, x.params) for x in counted(model, tmp_path).modules] == [("head", 5)]


def test_a_name_is_no_formula(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    model.graph.node[0].name = '=HYPERLINK("x")\x1b[2J'
    write_csv(counted(model, tmp_path), tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert (row["node"], row["other_flops"]) == ('\'=HYPERLINK("x")\\x1b[2J', "2")


def test_it_never_imports_tvm(small_model, tmp_path):
    flags = ["profile", small_model, "--html", tmp_path / "out.html", "--json"]
    command = [sys.executable, "-X", "importtime", "-m", "harness", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert '"macs_range"' in result.stdout and " tvm" not in result.stderr
