import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import harness
from harness.artifact import Artifact
from models.failures import frozen_router
from tests.support import cli, save


@pytest.mark.parametrize(
    "flags",
    [["--target=cpu"], ["--target=trt", "--exclude=Resize", "--precision=fp16", "--arch=sm_90"]],
)
def test_other_folders_and_hash_seeds_give_the_same_bytes(small_model, tmp_path, flags):
    builds = []
    for seed, name in enumerate(("a", "longer name é")):
        (folder := tmp_path / name).mkdir()
        variables = os.environ | {
            "PYTHONHASHSEED": str(seed),
            "XDG_CACHE_HOME": str(folder / "cache"),
        }
        cli(
            "compile",
            shutil.copy(small_model, folder),
            *flags,
            "-o",
            folder / "out",
            env=variables,
            check=True,
        )
        names = ("manifest.json", *Artifact.open(folder / "out").manifest.needed_files())
        builds.append({name: (folder / "out" / name).read_bytes() for name in names})
    assert [name for name in builds[0] if builds[0][name] != builds[1][name]] == []


def test_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("HARNESS_NO_CACHE")
    path = tmp_path / "model.onnx"
    onnx.save(
        frozen_router(), path, save_as_external_data=True, location="data", size_threshold=500
    )

    def build(**options):
        return harness.compile(path, "cpu", tmp_path / "out", **options)

    first, second = build(), build()
    assert (first.cached, second.cached, second.findings) == (False, True, first.findings)
    script = (
        f"import harness, sys; harness.compile('{path}', 'cpu', '{path}-2'); print(*sys.modules)"
    )
    assert not {"tvm", "onnx"} & set(
        subprocess.check_output([sys.executable, "-c", script], text=True).split()
    )
    assert not build(cache=False).cached and not build(precision="fp16").cached

    for library in (tmp_path / "cache").glob("harness/builds/*/artifact/model.so"):
        library.write_bytes(b"")
    assert not build().cached and build().cached
    (np.fromfile(tmp_path / "data", np.float32) * 2).tofile(tmp_path / "data")
    assert not build().cached


def test_a_moved_model_is_the_source_of_its_cached_build(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("HARNESS_NO_CACHE")
    path = save("g (float[2] x) => (float[2] y) { y = Neg(x) }", tmp_path)
    harness.compile(path, "cpu", tmp_path / "out")
    report = harness.compile(moved := path.rename(tmp_path / "moved.onnx"), "cpu", tmp_path / "out")
    assert report.cached and Path(Artifact.open(report).build_record["source"]["path"]) == moved
