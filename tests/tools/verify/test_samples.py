"""Seeded samples are valid, and vary as far as is safe."""

import numpy as np
import pytest

import harness
from harness.errors import InputError
from harness.frontend.analysis.samples import valid_samples
from harness.support.options import ModelOptions
from harness.tools.bench.run import bench
from harness.tools.bundle.write import write_bundle
from harness.tools.simplify import simplify
from tests.support import expected, prepared, save

TABLE = "float[50,2] table = {" + ", ".join(map(str, range(100))) + "}"


def drawn(folder, inputs, body, constants="int64 unused = {0}", **options):
    """Two samples, which ONNX Runtime takes, stacked for each input."""
    path = save(f"g ({inputs}) => (y) <{constants}> {{ {body} }}", folder)
    samples = valid_samples(prepared(path, **options)[0])
    assert len(samples) == 2 and all(np.isfinite(expected(path, s)[0]).all() for s in samples)
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


@pytest.mark.parametrize("op", ["Div", "Mod"])
@pytest.mark.parametrize("kind", ["int32", "int64", "uint8", "uint32"])
def test_divisors_vary_and_are_never_zero(tmp_path, op, kind):
    found = drawn(tmp_path, f"{kind}[2000] a, {kind}[2000] b", f"y = {op}(a, b)")
    assert found["b"].all() and min(len(np.unique(array)) for array in found.values()) > 200
    assert ((found["a"] < 0).any(), (found["b"] < 0).any()) == ("u" not in kind,) * 2


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("int64[500] a", "d = Sub(a, two)  y = Div(a, d)"),
        ("int64[20] a, int64[20] b", "d = Sub(a, b)  y = Mod(a, d)"),
        ("float[20] x", "d = Cast<to=7>(x)  y = Div(two, d)"),
        ("int64[20] a, int64[20] b", "c = Mul(a, b)  i = Add(c, two)  y = Gather(table, i)"),
        ("int64[2] size", "y = Expand(two, size)"),
        ("int64[3] lengths, float[4,3] x", "y = ReverseSequence(x, lengths)"),
    ],
)
def test_computed_divisors_indices_and_sizes_are_valid(tmp_path, inputs, body):
    drawn(tmp_path, inputs, body, f"int64 two = {{2}}, {TABLE}")


def test_indices_cover_their_table(tmp_path):
    body = "doubled = Concat<axis=0>(table, table)  i = Add(ids, two)  y = Gather(doubled, i)"
    ids = drawn(tmp_path, "int64[1000] ids", body, f"int64 two = {{2}}, {TABLE}")["ids"]
    assert set(ids.ravel() + 2) == set(range(100))
    pairs = drawn(tmp_path, "int64[500,2] at", "y = GatherND(table, at)", TABLE)["at"]
    assert pairs.max(axis=(0, 1)).tolist() == [49, 1]


def test_a_scatter_writes_no_place_twice(tmp_path):
    found = drawn(tmp_path, "int64[90,2] at, float[90] x", "y = ScatterND(table, at, x)", TABLE)
    assert len(np.unique(found["at"][0], axis=0)) == 90
    body = "y = ScatterElements(table, at, x)"
    found = drawn(tmp_path, "int64[40,2] at, float[40,2] x", body, TABLE)
    assert [len(set(column)) for column in found["at"][0].T] == [40, 40]


def test_masks_stay_masks_and_lengths_mask_some(tmp_path):
    body = "f = Cast<to=1>(m)  hidden = Sub(one, f)  y = Mul(hidden, low)"
    mask = drawn(tmp_path, "int64[1,16] m", body, "float one = {1}, float low = {-3e38}")["m"]
    assert set(mask.ravel()) == {0, 1}
    body = "places = Range(zero, end, one)  y = Less(places, n)"
    constants = "int64 zero = {0}, int64 end = {100}, int64 one = {1}"
    assert set(drawn(tmp_path, "int64[1] n", body, constants)["n"].ravel()) <= set(range(50, 100))


def branching(condition, inputs="float[8] x"):
    return f"""g ({inputs}) => (float[8] y) <float zero = {{0}}, float far = {{1234.5}}> {{
        total = ReduceSum<keepdims=0>(x)  {condition}
        [choice] y = If(c) <then_branch = t () => (float[8] a) {{ a = Neg(x) }},
                            else_branch = e () => (float[8] b) {{ b = Sin(x) }}> }}"""


@pytest.mark.parametrize("branch", ["then", "else"])
def test_samples_take_a_pinned_branch(tmp_path, branch):
    path = save(branching("c = Identity(flag)", "float[8] x, bool flag"), tmp_path)
    samples = valid_samples(prepared(path, pin_if={"choice": branch})[0])
    assert [bool(sample["flag"]) for sample in samples] == [branch == "then"] * 2


def test_commands_find_samples_for_a_pinned_branch(tmp_path):
    path = save(branching("c = Less(total, zero)"), tmp_path)
    built = harness.compile(path, "cpu", tmp_path / "out", pin_if={"choice": "then"}).artifact
    assert bench([built], seconds=0.01).timings
    write_bundle(built, tmp_path / "bundle", None, [], None)
    assert np.load(tmp_path / "bundle" / "inputs.npz")["x"].sum() < 0
    options = ModelOptions(pin_if={"choice": "then"})
    check = simplify(path, tmp_path / "simple.onnx", options, False).check
    assert (check.passed, check.samples) == (True, 2)


def test_the_seeded_samples_are_blamed_where_none_takes_it(tmp_path):
    path = save(branching("c = Equal(total, far)"), tmp_path)
    with pytest.raises(InputError, match=r"seeded samples.*'choice' is pinned.*--inputs"):
        valid_samples(prepared(path, pin_if={"choice": "then"})[0])
