"""What many tests need: small models, builds, and comparisons with ONNX Runtime."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

import harness
from harness.artifact.store import Artifact
from harness.backends.tensorrt.library import find_tensorrt
from harness.frontend import ort, source
from harness.frontend.prepare import prepare
from harness.support.diagnostics import Diagnostics
from harness.support.machine import find_gpu
from harness.support.options import ModelOptions, compute_capability

ROOT = Path(__file__).parent.parent
SHARED_MODELS = ROOT.parent / "shared" / "models"


def defects(check):
    """The models of the patch ledger that TVM fails that check on."""
    files = sorted(ROOT.glob("patches/*/defect.toml"))
    return [
        f.with_name("model.onnxtxt")
        for f in files
        if tomllib.loads(f.read_text())["check"] == check
    ]


def parse(text, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]>\n{text}')


def save(model, folder, name="model.onnx", opset=17):
    path = Path(folder, name)
    onnx.save(parse(model, opset) if isinstance(model, str) else model, path)
    return path


def shared_model(name, folder):
    """A reference model that is kept beside the checkout, not in it."""
    if (SHARED_MODELS / f"{name}.onnx").exists():
        return SHARED_MODELS / f"{name}.onnx"
    if not (SHARED_MODELS / f"{name}.skeleton").exists():
        pytest.skip(f"the reference model {name} is not here")
    subprocess.run([sys.executable, SHARED_MODELS / "fill.py", name, folder], check=True)
    return Path(folder, f"{name}.onnx")


def prepared(path, **options):
    model, diagnostics = source.load(path), Diagnostics()
    prepare(model, ModelOptions(**options), diagnostics)
    return model, diagnostics


def random_feeds(specs, seed=0):
    random = np.random.default_rng(seed)
    return {
        spec.name: np.asarray(
            random.standard_normal(spec.shape)
            if "float" in spec.dtype
            else random.integers(2, size=spec.shape),
            spec.dtype,
        )
        for spec in specs
    }


def expected(path, feeds):
    return ort.open_session(path, optimise=False).run(None, feeds)


def assert_close(actual, wanted, tolerance=1e-4):
    for got, reference in zip(actual, wanted, strict=True):
        assert (got.dtype, got.shape) == (reference.dtype, reference.shape)
        np.testing.assert_allclose(got, reference, rtol=tolerance, atol=tolerance)


def must_emulate(artifact):
    """Tests use the GPU wherever this machine has one that can run the artifact."""
    manifest, gpu = Artifact.open(artifact).manifest, find_gpu()
    if gpu is None or manifest.target == "cpu":
        return True
    is_too_old = manifest.kernels and gpu.capability < compute_capability(manifest.arch)
    return bool(is_too_old or (manifest.regions and not find_tensorrt().lists(gpu.capability)))


def cli_verify(artifact):
    return cli_json("verify", artifact, *["--emulate"] * must_emulate(artifact))


def load(artifact, **options):
    return harness.load(artifact, emulate=must_emulate(artifact), **options)


def check_build(path, folder, target, feeds=None, tolerance=1e-4, **options):
    """Compile, run on two inputs, and hold the results to ONNX Runtime's."""
    report = harness.compile(path, target, Path(folder, f"built-{target}"), **options)
    with load(report) as session:
        for sample in feeds or [random_feeds(session.get_inputs(), seed) for seed in range(2)]:
            assert_close(session.run(None, sample), expected(path, sample), tolerance)
    return report, session


def cli(*arguments, **settings):
    command = [sys.executable, "-m", "harness", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **settings)


def cli_json(*arguments, status=0, **settings):
    result = cli(*arguments, "--json", **settings)
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)
