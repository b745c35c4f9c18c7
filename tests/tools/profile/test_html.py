import shutil

import onnx
import pytest
from playwright.sync_api import sync_playwright

from tests.support import cli, save

HOSTILE = '<img src=x onerror="document.title=1">{{7*7}}'


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_report_in_a_browser(small_model, tmp_path):
    model, report = onnx.load(small_model), tmp_path / "report.html"
    model.graph.node[2].name = HOSTILE
    flags = ["--target=trt", "--dry-run", "--exclude=Resize", "--html", report]
    cli("compile", save(model, tmp_path), *flags, check=True)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(report.as_uri())

        def nodes():
            return page.locator("#sortable tbody tr:visible td:first-child").all_inner_texts()

        assert nodes() == ["/Conv_0", "/Relu_1", HOSTILE, "/Conv_3", "/Softmax_4"]
        stretches = [part.get_attribute("title") for part in page.locator(".partition div").all()]
        assert stretches == [
            "TensorRT region 0. ",
            "TVM. excluded by --exclude Resize",
            "TensorRT region 1. ",
        ]
        page.get_by_role("button", name="MACs").click()
        assert nodes()[:2] == ["/Conv_3", "/Conv_0"]
        page.get_by_role("button", name="MACs").click()
        page.get_by_role("searchbox").fill("conv")
        assert nodes() == ["/Conv_0", "/Conv_3"]
        assert (requests, errors, page.locator("img").count()) == ([report.as_uri()], [], 0)
