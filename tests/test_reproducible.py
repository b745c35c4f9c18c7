import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import harness
from harness.artifact.cache import environment
from harness.artifact.store import Artifact
from harness.frontend import source
from models.failures import frozen_router
from tests.support import cli, parse, save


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


def test_the_cache(tmp_path, own_cache):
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


class Foreign:
    """Like JAX's and PyTorch's tensors, it is no numpy array, and its repr leaves values out."""

    def __init__(self, values):
        self._array = np.float32(values)

    def __repr__(self):
        return "Array([...])"


class ArrayLike(Foreign):
    def __array__(self, dtype=None, copy=None):
        return self._array


class DlpackOnly(Foreign):
    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("HARNESS_NO_CACHE")


def test_constants_and_samples_are_keyed_by_their_contents(tmp_path, own_cache):
    path = save("g (float[2] x, float[2] k) => (float[2] y) { y = Add(x, k) }", tmp_path)

    def build(constant, samples=()):
        settings = {"constants": {"k": constant}, "samples": samples}
        report = harness.compile(path, "cpu", tmp_path / "out", **settings)
        (y,) = harness.load(report).run(None, {"x": np.zeros(2, np.float32)})
        return report.cached, y.tolist()

    assert build(ArrayLike([1, 2])) == (False, [1, 2])
    assert build(ArrayLike([1, 3])) == (False, [1, 3])
    for same in (np.float32([1, 2]), DlpackOnly([1, 2]), list(np.float32([1, 2]))):
        assert build(same) == (True, [1, 2])
    samples = [[{"x": ArrayLike([n, 0])}] for n in (1, 2, 1)]
    assert [build(5, iter(each)) for each in samples] == [(c, [5, 5]) for c in (False, False, True)]
    with pytest.raises(harness.InputError, match="--const k"):
        build(Foreign([1, 2]))


def test_a_model_that_is_saved_during_its_build_is_not_cached(tmp_path, own_cache, monkeypatch):
    path, data = tmp_path / "model.onnx", tmp_path / "data"
    model = parse("g (float[2] x) => (float[2] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([1, 1]), "w"))
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    load = source.load

    def load_and_save_again(*arguments):
        loaded = load(*arguments)
        data.unlink()
        np.float32([2, 2]).tofile(data)
        return loaded

    with monkeypatch.context() as patch:
        patch.setattr(source, "load", load_and_save_again)
        harness.compile(path, "cpu", tmp_path / "out")
    session = harness.load(harness.compile(path, "cpu", tmp_path / "out"))
    assert session.run(None, {"x": np.zeros(2, np.float32)})[0].tolist() == [2, 2]


def test_an_upgraded_compiler_changes_the_key(tmp_path, monkeypatch):
    (compiler := tmp_path / "cross-g++").touch(0o755)
    monkeypatch.setenv("HARNESS_CROSS_CXX", str(compiler))
    before = environment()
    assert environment() == before
    compiler.write_text("newer")
    assert environment() != before


def test_a_moved_model_is_the_source_of_its_cached_build(tmp_path, own_cache):
    path = save("g (float[2] x) => (float[2] y) { y = Neg(x) }", tmp_path)
    harness.compile(path, "cpu", tmp_path / "out")
    report = harness.compile(moved := path.rename(tmp_path / "moved.onnx"), "cpu", tmp_path / "out")
    assert report.cached and Path(Artifact.open(report).build_record["source"]["path"]) == moved
