"""The paths of a model over 2 GB, with the threshold lowered."""

import numpy as np
import onnx
import pytest

import harness
from harness import InputError
from harness.frontend import storage
from harness.frontend.importer import import_model
from harness.ops.nodes import constant_of
from harness.support.options import ModelOptions
from harness.support.relax.dataflow import all_bindings
from harness.support.relax.exprs import array_of, is_constant, leaves
from harness.tools.simplify import simplify
from models.network import Network
from tests.support import assert_close, check_build, expected, prepared


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "LARGEST_INLINE_BYTES", 1000)
    net = Network()
    x = net.input("x", net.random.random((4, 128), np.float32))
    for _ in range(3):
        x = net.op("Tanh", net.layer("MatMul", x, (128, 128)))
    path = tmp_path / "model.onnx"
    onnx.save(net.model({"y": x}), path, save_as_external_data=True, location="weights.onnx.data")
    return path


def test_weights_reach_relax_without_a_copy(model):
    static, _ = prepared(model)
    mapped = list(map(constant_of, static.graph.initializers.values()))
    bindings = all_bindings(import_model(static).module["main"].body)
    weights = [array_of(x) for b in bindings for x in leaves(b.value) if is_constant(x)]
    weights = [array for array in weights if array.ndim == 2]
    assert [any(np.shares_memory(w, m) for m in mapped) for w in weights] == [True] * 3
    assert not any(array.flags.owndata or array.flags.writeable for array in mapped)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 1e-2)])
def test_simplify_writes_external_data(model, tmp_path, precision, tolerance):
    output = tmp_path / "out" / "simple.onnx"
    assert simplify(model, output, ModelOptions(precision=precision), False).check.passed
    assert {file.name for file in output.parent.iterdir()} == {"simple.onnx", "simple.onnx.data"}
    assert output.stat().st_size < 4000
    feeds = {"x": np.ones((4, 128), np.float32)}
    assert_close(expected(output, feeds), expected(model, feeds), tolerance)


def test_a_region_keeps_its_weights_beside_it(model, tmp_path):
    report, session = check_build(model, tmp_path, "trt")
    (region,), folder = session.artifact.manifest.regions, session.artifact.folder
    assert region.engine and (folder / region.onnx).stat().st_size < 4000
    (folder / region.data).write_bytes(b"")
    with pytest.raises(InputError, match=r"region0\.onnx\.data does not match"):
        harness.load(report, emulate=True)
