"""A rewrite that gives up says so."""

from onnx import inliner

from harness.frontend import ort
from tests.support import prepared, save


def kinds(text, folder):
    _, diagnostics = prepared(save(text, folder, opset=18))
    return [(finding.kind, finding.message) for finding in diagnostics.findings]


def fail(*arguments, **keywords):
    raise RuntimeError("the cause")


def test_a_node_that_cannot_be_folded(tmp_path, monkeypatch):
    text = "g (float[2] x) => (float[2] y) <float[2] c = {1, 2}> { s = Sin(c)  y = Add(x, s) }"
    assert kinds(text, tmp_path) == []
    monkeypatch.setattr(ort, "_evaluated", fail)
    ((kind, message),) = kinds(text, tmp_path)
    assert kind == "not_folded" and "Sin" in message and "the cause" in message


def test_a_function_that_cannot_be_expanded(tmp_path, monkeypatch):
    text = "g (float[4,4] x) => (float[2,2] y) <int64[2] s = {2, 2}> { y = CenterCropPad(x, s) }"
    assert kinds(text, tmp_path) == []
    monkeypatch.setattr(inliner, "inline_selected_functions", fail)
    ((kind, message),) = kinds(text, tmp_path)
    assert kind == "not_expanded" and "CenterCropPad" in message and "the cause" in message
