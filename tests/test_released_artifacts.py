"""Artifacts of format 1, which the first release builds here, from this repository's history."""

import io
import subprocess
import sys
import tarfile

import numpy as np
import pytest

import harness
from harness.artifact.store import Artifact
from tests.support import (
    ROOT,
    assert_close,
    cli_json,
    cli_verify,
    expected,
    load,
    random_feeds,
    save,
)

RELEASE = "34cd943"
TAIL = """g (float[n,64] x) => (float[m,64] y) <float zero = {0}, int64[1] axes = {1}> {
    w = Constant<value = float[64,64] {%s}>()  a = MatMul(x, w)
    sums = ReduceSum<keepdims=0>(a, axes)  on = Greater(sums, zero)
    y = Compress<axis=0>(a, on) }"""
PINNED = """g (float[4] x) => (float[4] y) <float zero = {0}> {
    sum = ReduceSum<keepdims=0>(x)  on = Greater(sum, zero)
    [choose] y = If(on) <then_branch = a () => (float[4] t) { t = Exp(x) },
                         else_branch = b () => (float[4] e) { e = Neg(x) }> }"""


@pytest.fixture(scope="module")
def compile_as_released(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE, "harness"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(release := tmp_path_factory.mktemp("release"), filter="data")

    def build(model, folder, *flags):
        command = [sys.executable, "-m", "harness", "compile", model, *flags, "-o", folder / "old"]
        subprocess.run(command, cwd=release, check=True)
        assert Artifact.open(folder / "old").manifest.format_version == 1
        return folder / "old"

    return build


@pytest.mark.parametrize("target", ["cpu", "cuda", "trt"])
def test_it_verifies(compile_as_released, small_model, target, tmp_path):
    flags = [f"--target={target}", *["--exclude=Resize"] * (target == "trt")]
    artifact = compile_as_released(small_model, tmp_path, *flags)
    assert cli_verify(artifact)["passed"]
    refusal = cli_json("bundle", artifact, "--lang=c", "-o", tmp_path / "c", status=2)["error"]
    assert f"compile MODEL --target {target}" in refusal


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_a_tail_with_weights_and_two_shapes(compile_as_released, target, tmp_path):
    weights = np.random.default_rng(0).standard_normal(64 * 64)
    model = save(TAIL % ",".join(f"{w:.3f}" for w in weights), tmp_path)
    flags = f"--target={target}", "--shape=x:5x64", "--shape=x:9x64"
    artifact = compile_as_released(model, tmp_path, *flags)
    with load(artifact) as session:
        for build in session.artifact.specialisations:
            assert build.manifest.tail
            feeds = random_feeds(build.manifest.inputs)
            assert_close(session.run(None, feeds), expected(model, feeds))


def test_a_pinned_branch_is_still_guarded(compile_as_released, tmp_path):
    flags = "--target=cpu", "--pin-if=choose=then"
    with harness.load(compile_as_released(save(PINNED, tmp_path), tmp_path, *flags)) as session:
        x = np.float32([1, 2, 3, 4])
        assert_close(session.run(None, {"x": x}), [np.exp(x)])
        with pytest.raises(harness.InputError, match="pinned"):
            session.run(None, {"x": -x})
