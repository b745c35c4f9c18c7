import numpy as np
import onnx_ir as ir
import pytest

import harness
from harness import CheckError, InputError
from harness.frontend import ort
from harness.frontend.prepare import count_operators
from harness.ops.dtypes import TensorSpec
from models.network import Network
from tests.support import assert_close, expected, prepared, random_feeds, save


def mixture(experts, dispatch="ScatterElements", between=None, gain=1.0):
    """Top 2 of 4 on six tokens. Expert 0 is scaled by `gain`."""
    net = Network()
    x = net.input("x", net.random.standard_normal((6, 8), np.float32))
    weights, chosen = net.ops(
        "TopK", [net.op("Softmax", net.layer("MatMul", x, (8, 4), 3)), [2]], 2
    )
    chosen = net.op("Cast", net.op("Reshape", chosen, [6, 2, 1]), to=6)
    total = net.op("Mul", x, 0.0)
    for expert in experts:
        mask = net.op("Reshape", net.op("Equal", chosen, np.int32(expert)), [6, 2])
        matrix = net.random.standard_normal((8, 8), np.float32) * np.float32(1 if expert else gain)
        if dispatch == "masked":
            share = net.op("ReduceSum", net.op("Mul", weights, net.op("Cast", mask, to=1)), [1])
            total = net.op("Add", total, net.op("Mul", net.op("MatMul", x, matrix), share))
            continue
        rows = net.op("Gather", net.op("NonZero", mask), 0)
        result = net.op("MatMul", net.op("Gather", x, rows), matrix)
        result = between(net, result) if between else result
        column = net.op("Unsqueeze", rows, [1])
        if dispatch == "ScatterND":
            total = net.op(
                dispatch, total, column, net.op("Add", net.op("Gather", total, rows), result)
            )
        else:
            places = net.op("Expand", column, net.op("Shape", result))
            total = net.op(dispatch, total, places, result, reduction="add")
    return net.model({"y": total})


def frozen(path):
    return [(f.experts, f.missing) for f in prepared(path)[1].findings if f.kind == "frozen_router"]


@pytest.mark.parametrize("dispatch", ["masked", "ScatterElements"])
def test_only_a_router_that_lost_experts_is_flagged(tmp_path, dispatch):
    assert frozen(save(mixture(range(4), dispatch), tmp_path)) == []
    path = save(mixture([1, 3], dispatch), tmp_path)
    assert frozen(path) == [(4, [0, 2])]
    with pytest.raises(CheckError, match="Export again"):
        harness.compile(path, "cpu", dry_run=True, strict=True)


def test_a_test_for_one_class_is_no_router(tmp_path):
    net = Network()
    x = net.input("x", net.random.random((6, 8), np.float32))
    is_person = net.op("Equal", net.op("ArgMax", net.layer("MatMul", x, (8, 5)), axis=1), 0)
    boxes = net.op("Where", is_person, net.layer("MatMul", x, (8, 4)), 0.0)
    assert frozen(save(net.model({"boxes": boxes}), tmp_path)) == []


@pytest.mark.parametrize("dispatch", ["ScatterElements", "ScatterND"])
def test_dense_selects_so_that_an_unchosen_inf_cannot_leak(tmp_path, dispatch):
    path = save(mixture(range(4), dispatch, gain=np.inf), tmp_path)
    model, diagnostics = prepared(path, dense=True)
    assert not {"NonZero", dispatch} & count_operators(model).keys()
    assert "FLOPs" in diagnostics.rewrites[-1].message
    feeds = random_feeds([TensorSpec("x", "float32", (6, 8))])
    (wanted,) = expected(path, feeds)
    assert 0 < np.isfinite(wanted).mean() < 1
    assert_close(ort.open_session(ir.to_proto(model)).run(None, feeds), [wanted])


@pytest.mark.parametrize(
    "between",
    [
        lambda net, x: net.op("Softmax", x, axis=0),
        lambda net, x: net.op("Div", x, net.op("Cast", net.op("Size", x), to=1)),
    ],
)
def test_dense_refuses_an_expert_that_mixes_its_rows(tmp_path, between):
    with pytest.raises(InputError, match="rows"):
        prepared(save(mixture(range(4), between=between), tmp_path), dense=True)
