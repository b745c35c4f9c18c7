import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wheel", "git"])
def test_installed_away_from_the_checkout(how, small_model, tmp_path):
    pip, site = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site"
    if how == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
    what = next(tmp_path.glob("*.whl")) if how == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([*pip, "install", "--no-deps", "--target", site, what], check=True)
    variables = os.environ | {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(tmp_path / "cache")}

    def python(*words):
        return subprocess.check_output(
            [sys.executable, *words], cwd=tmp_path, env=variables, text=True
        )

    assert python("-c", "import harness; print(harness.__file__)").startswith(str(site))
    for flags in (["--target=cpu"], ["--target=trt", "--exclude=Conv", "--html=report.html"]):
        python("-m", "harness", "compile", small_model, *flags, "-o", "built")
        assert "Matches" in python("-m", "harness", "verify", "built", "--emulate")


def test_the_tensorrt_image_holds_the_release_that_onnx_runtimes_provider_links():
    pins = (ROOT / "docker" / "requirements-tensorrt.txt").read_text()
    assert set(re.findall(r"^tensorrt[\w-]*==(\d+)", pins, re.MULTILINE)) == {"10"}
