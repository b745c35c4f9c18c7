import re

import numpy as np
import onnx
import pytest

import harness
from harness.ops import registry
from tests.support import ROOT, load, save

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def block(page, start):
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return next(text for text in blocks if text.startswith(start))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / (file or page.name)
        assert linked.exists() and (not anchor or anchor in anchors(linked)), (file, anchor)
    for path in re.findall(r"`(\w+/[\w/]+(?:/|\.py|\.cc))`", page.read_text()):
        assert (ROOT / path).exists() or (ROOT / "harness" / path).exists(), path


def result(call, folder, target, **options):
    text = f"""<ir_version: 9, opset_import: ["" : 17, "my" : 1]>
        g (float[8,8] x) => (float[8,8] y) {{ a = MatMul(x, x)  y = my.{call}(a) }}"""
    path = save(onnx.parser.parse_model(text), folder)
    report = harness.compile(path, target, folder / "out", **options)
    assert (len(report.regions), report.fallback) == (target == "trt", [])
    assert report.kernels is None or report.kernels.launches == 1
    x = np.random.default_rng(0).standard_normal((8, 8), np.float32) / 3
    with load(report) as session:
        return session.run(None, {"x": x})[0], x @ x


@pytest.mark.parametrize("target", ["cpu", "cuda", "trt"])
def test_the_walk_throughs_activation_fuses_on_every_target(target, tmp_path, monkeypatch):
    monkeypatch.setitem(registry.REGISTRY, ("my", "LeCunTanh"), registry.Operator())
    exec(block("extending.md", "from harness"), {})
    y, a = result("LeCunTanh<slope = 2.0>", tmp_path, target)
    np.testing.assert_allclose(y, 1.7159 * np.tanh(2 * a), atol=1e-5)


def test_the_custom_operator(tmp_path):
    define = block("custom-operators.md", "<domain")
    y, a = result("ScaledTanh<by = 3.0>", tmp_path, "cpu", define=define)
    np.testing.assert_allclose(y, 3 * np.tanh(a), atol=1e-5)
