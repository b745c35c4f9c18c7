from pathlib import Path

import numpy as np
import pytest

import harness
from harness import InputError
from harness.support.options import specialisations
from models.network import Network
from tests.support import assert_close, cli_json, expected, load, save

WEIGHT_BYTES = 4 * 2 * 96 * 256


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    net = Network()
    x, mask = (net.input(name, np.ones((1, 4, 96), np.float32)) for name in ("x", "mask"))
    hidden = net.op("LeakyRelu", net.layer("MatMul", net.op("Mul", x, mask), (96, 256)))
    model = net.model({"y": net.layer("MatMul", hidden, (256, 96))})
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[1].dim_param = "tokens"
    return save(model, tmp_path_factory.mktemp("tokens"))


def feeds_for(tokens):
    random = np.random.default_rng(tokens)
    return {name: random.standard_normal((1, tokens, 96), np.float32) for name in ("x", "mask")}


@pytest.mark.parametrize("target", ["cpu", "trt", pytest.param("cuda", marks=pytest.mark.slow)])
def test_a_session_picks_by_shape(model, tmp_path, target):
    counts = (1, 32, 130) if target == "cpu" else (1, 32)
    report = harness.compile(model, target, tmp_path, shapes={"x": [(1, n, 96) for n in counts]})
    with load(report) as session:
        assert session.shapes == report.shapes and len(report.shapes) == len(counts)
        for tokens in (*counts, 1):
            assert_close(session.run(None, feeds_for(tokens)), expected(model, feeds_for(tokens)))
        with pytest.raises(InputError, match=r"x:1x5x96(.|\n)*x:1x1x96.*\n.*x:1x32x96"):
            session.run(None, feeds_for(5))
    if target == "trt":
        assert all(Path(tmp_path, region.engine).is_file() for region in report.regions)
    else:
        assert (tmp_path / "weights.bin").stat().st_size == WEIGHT_BYTES
        assert all(file.stat().st_size < WEIGHT_BYTES / 2 for file in tmp_path.rglob("*.so"))
    harness.compile(model, "cpu", tmp_path, shapes={"x": (1, 2, 96)})
    assert not list(tmp_path.glob("shapes*"))


def test_verify_checks_each_and_bench_follows_its_inputs(model, tmp_path):
    shapes = ("--shape", "x:1x2x96", "--shape", "x:1x7x96")
    cli_json("compile", model, "--target", "cpu", "-o", tmp_path / "out", *shapes)
    assert cli_json("verify", tmp_path / "out")["samples"] == 4
    np.savez(tmp_path / "in.npz", **feeds_for(7))
    timed = cli_json("bench", tmp_path / "out", "--inputs", tmp_path / "in.npz", "--duration", 0.01)
    assert timed["ratios"]


def test_the_nth_shapes_go_together():
    given = {"a": [(1,), (2,)], "b": [(3,), (4,)], "c": (5, 6), "d": ()}
    assert [tuple(found.values()) for found in specialisations(given)] == [
        ((1,), (3,), (5, 6), ()),
        ((2,), (4,), (5, 6), ()),
    ]
    with pytest.raises(InputError, match="'a' has 2 shapes"):
        specialisations(given | {"c": [(1,), (2,), (3,)]})
    with pytest.raises(InputError, match="twice"):
        specialisations({"a": [(1,), (1,)]})
