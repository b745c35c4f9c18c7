"""The pack, rehearsed on the emulator. It also holds each kernel family to numpy."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.gpu.pack import write_pack
from harness.compiler.cuda.tuning import read_records
from harness.emulator.host_build import sanitiser_environment
from models.network import Network
from models.yolo11 import yolo11n_seg
from tests.support import ROOT, save


def families(seed):
    """One layer of each kind, on random odd sizes."""
    net = Network(seed)

    def size(low, high, unit=1):
        return int(net.random.integers(low, high)) * unit

    def image(channels):
        shape = (size(1, 3), channels, size(3, 7) * 2 + 1, size(2, 6) * 2 + 1)
        return net.input(f"x{size(0, 10**6)}", net.random.random(shape, np.float32))

    x = net.op("Relu", net.conv(image(3), size(2, 4, 8), 3, 2))
    odd = net.op("Tanh", net.conv(x, size(3, 12) * 2 + 1, 3))
    dilated = net.layer("Conv", odd, (10, odd.shape[1], 2, 3), dilations=[2, 1], pads=[1, 2, 2, 0])
    pools = [x]
    for _ in range(2):
        pools.append(net.op("MaxPool", pools[-1], kernel_shape=[3, 3], pads=[1] * 4))
    tokens = net.op("Transpose", net.op("Reshape", odd, [0, 0, -1]), perm=[0, 2, 1])
    weights = net.op(
        "Softmax", net.op("MatMul", tokens, net.op("Transpose", tokens, perm=[0, 2, 1]))
    )
    results = [
        dilated,
        net.conv(x, size(1, 6, 2), 3, groups=2),
        net.conv(odd, odd.shape[1], 5, 2, groups=odd.shape[1]),
        net.layer("ConvTranspose", x, (x.shape[1], 16, 2, 2), strides=[2, 2]),
        net.op("AveragePool", odd, kernel_shape=[3, 2], pads=[1, 0, 1, 1]),
        net.op("Concat", *pools, net.op("Abs", x), axis=1),
        net.op(
            "LayerNormalization", net.op("MatMul", weights, tokens), np.float32([2] * odd.shape[1])
        ),
    ]
    return net.model({f"y{index}": result for index, result in enumerate(results)})


def rehearse(model, folder, precision, candidates):
    size = write_pack(folder / "pack", [save(model, folder)], "sm_90", precision, None, candidates)
    assert size < 50e6
    command = [sys.executable, folder / "pack", "--emulate", "-o", folder / "results.json"]
    subprocess.run(command, check=True, env=os.environ | sanitiser_environment())
    results = json.loads((folder / "results.json").read_text())
    assert results["kernels"] and all(row["passed"] for row in results["kernels"])
    assert not any(row["microseconds"] for row in results["kernels"])
    return results


@pytest.mark.parametrize("precision", ["fp16", pytest.param("fp32", marks=pytest.mark.slow)])
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_every_family_under_address_sanitizer(tmp_path, monkeypatch, seed, precision):
    monkeypatch.setenv("HARNESS_SANITIZE", "1")
    results = rehearse(families(seed), tmp_path, precision, candidates=1)
    kinds = {row["kind"] for row in results["kernels"]}
    assert kinds == {"Convolution", "Product", "Pool", "Normalise", "Copy"}


@pytest.mark.parametrize("precision", ["fp16", pytest.param("fp32", marks=pytest.mark.slow)])
def test_many_tiles(tmp_path, precision):
    net = Network()
    x = net.op("Relu", net.input("x", net.random.random((1, 72, 13, 11), np.float32)))
    model = net.model({"y": net.conv(x, 136, 3)})
    results = rehearse(model, tmp_path, precision, candidates=8)
    assert len({str(row["tile"]) for row in results["kernels"]}) == 8

    keep = [
        sys.executable,
        "-m",
        "benchmarks.gpu",
        "keep",
        tmp_path / "results.json",
        "--folder",
        tmp_path,
    ]
    assert subprocess.run(keep, cwd=ROOT, capture_output=True).returncode == 2
    # Made-up times, in which the fastest tile is wrong and the second must win.
    rows = [row | {"microseconds": n, "passed": n > 0} for n, row in enumerate(results["kernels"])]
    (tmp_path / "results.json").write_text(
        json.dumps(results | {"emulated": False, "kernels": rows})
    )
    subprocess.run(keep, cwd=ROOT, check=True)
    assert [tile.numbers for tile in read_records(tmp_path / "sm_90.json").values()] == [
        rows[1]["tile"]
    ]


@pytest.mark.slow
def test_the_pytorch_peer_computes_the_same_network(tmp_path):
    pytest.importorskip("torch")
    (model,) = rehearse(yolo11n_seg(64), tmp_path, "fp16", candidates=1)["models"]
    assert model["passed"] == {"harness": True, "PyTorch cuDNN": True}
