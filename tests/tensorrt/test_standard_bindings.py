"""`make test-tensorrt`. Standard TensorRT needs a GPU, but its bindings import over empty stubs."""

import os
import re
import subprocess
import sys

import pytest

from harness.support.toolchain import cxx
from tests.support import ROOT


@pytest.mark.bindings
@pytest.mark.parametrize("version", ["10.13.3.9", "10.16.1.11", "11.4.0.106"])
def test_our_calls_fit_the_real_bindings(version, small_model, tmp_path):
    install = ["pip", "--quiet", "install", "--no-deps", "--target", tmp_path]
    subprocess.run(
        [sys.executable, "-m", *install, f"tensorrt-cu13-bindings=={version}"], check=True
    )
    needs = subprocess.check_output(["nm", "-Du", tmp_path / "tensorrt_bindings/tensorrt.so"])
    symbols = re.findall(r"U ((?:create|get|init)[A-Z]\w+)", needs.decode())
    link = [cxx(), "-shared", *(f"-Wl,--defsym={symbol}=1" for symbol in symbols)]
    for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        stub = tmp_path / f"lib{name}.so.{version.split('.')[0]}"
        subprocess.run([*link, "-x", "c++", os.devnull, "-o", stub], check=True)
    folders = dict.fromkeys(["PYTHONPATH", "LD_LIBRARY_PATH", "XDG_CACHE_HOME"], str(tmp_path))
    command = [sys.executable, "-m", "tests.tensorrt.checked_bindings", small_model]
    subprocess.run(command, cwd=ROOT, env=os.environ | folders, check=True)
