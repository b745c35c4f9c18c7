import os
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
