"""The pack, on a GPU or else on the emulator. It also holds each kernel family to numpy."""

import json
import shutil
import subprocess
import sys
import tarfile
from contextlib import contextmanager

import numpy as np
import pytest

from benchmarks.gpu.pack import write_pack
from benchmarks.gpu.records import winners
from harness.backends.cuda.tuning import read_records
from harness.support.machine import find_gpu
from models.network import Network
from models.yolo11 import yolo11n_seg
from tests.backends.test_cuda_chains import bottleneck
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


ARCH = find_gpu().arch if find_gpu() else "sm_90"


def command(folder, *flags, emulate=None):
    emulate = find_gpu() is None if emulate is None else emulate
    output = folder / "results.json"
    return [sys.executable, folder / "pack", "-o", output, *flags, *["--emulate"] * emulate]


def results_in(folder):
    return json.loads((folder / "results.json").read_text())


def rehearse(model, folder, precision, candidates, emulate=None):
    size = write_pack(folder / "pack", [save(model, folder)], ARCH, precision, None, candidates)
    assert size < 50e6
    subprocess.run(command(folder, emulate=emulate), check=True)
    results = results_in(folder)
    assert results["kernels"] and all(row["passed"] for row in results["kernels"])
    assert all((row["microseconds"] is None) == results["emulated"] for row in results["kernels"])
    return results


@pytest.mark.parametrize("precision", ["fp16", pytest.param("fp32", marks=pytest.mark.slow)])
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_every_family(tmp_path, seed, precision):
    results = rehearse(families(seed), tmp_path, precision, candidates=1)
    kinds = {row["kind"] for row in results["kernels"]}
    assert kinds == {"Convolution", "Matmul", "Pool", "Normalise", "Copy", "Attention"} | (
        {"Chain"} if precision == "fp16" else set()
    )
    (model,) = results["models"]
    assert model["bytes_copied_on_host"]["ordinary"] > model["bytes_copied_on_host"]["pinned"] == 0
    assert model["graph_with_transfers"]["nodes"] > model["graph"]["nodes"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_many_tiles(tmp_path, precision):
    net = Network()
    x = net.op("Relu", net.input("x", net.random.random((1, 72, 13, 11), np.float32)))
    model = net.model({"y": net.conv(x, 136, 3)})
    results = rehearse(model, tmp_path, precision, candidates=8, emulate=True)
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
    assert [tile.numbers for tile in read_records(tmp_path / f"{ARCH}.json").tiles.values()] == [
        rows[1]["tile"]
    ]


def test_a_fusion_is_timed_beside_its_parts_and_turned_off_if_it_loses(tmp_path):
    results = rehearse(bottleneck((9, 7)), tmp_path, "fp16", candidates=1, emulate=True)
    fusion = max(results["kernels"], key=lambda row: len(row["parts"]))
    for microseconds, pays in ((1.5, True), (9, False)):  # Made up; each part takes 1.
        rows = [
            row | {"microseconds": microseconds if row is fusion else 1}
            for row in results["kernels"]
        ]
        records = winners(rows)
        assert records.fusions[fusion["shape"]] is pays
        assert list(records.patches[fusion["shape"]]) == fusion["tile"]


@pytest.mark.slow
def test_the_pytorch_peer_computes_the_same_network(tmp_path):
    pytest.importorskip("torch")
    (model,) = rehearse(yolo11n_seg(64), tmp_path, "fp16", candidates=1)["models"]
    assert model["passed"] == {"harness": True, "PyTorch cuDNN": True}


@pytest.fixture(scope="module")
def branches(tmp_path_factory):
    """A cast and three convolutions, the last two side by side, with two tiles for each."""
    folder, net = tmp_path_factory.mktemp("branches"), Network()
    x = net.op("Relu", net.conv(net.input("x", net.random.random((1, 8, 9, 9), np.float32)), 16, 3))
    model = net.model({"wide": net.conv(x, 24, 3), "strided": net.conv(x, 8, 3, 2)})
    write_pack(folder / "pack", [save(model, folder)], ARCH, "fp16", None, candidates=2)
    return folder / "pack"


@contextmanager
def editing(pack, folder):
    """Gives the plan of a copy of the pack."""
    archive = shutil.copytree(pack, folder / "pack") / "payload.tar.xz"
    with tarfile.open(archive) as packed:
        packed.extractall(payload := folder / "payload", filter="data")
    yield (plan := json.loads((payload / "plan.json").read_text()))
    (payload / "plan.json").write_text(json.dumps(plan))
    with tarfile.open(archive, "w:xz") as packed:
        packed.add(payload, ".")


def replace_body(variant, statement):
    variant["entry"] = f'extern "C" __global__ void {variant["name"]}() {{ {statement} }}'


def test_no_failure_loses_another_result(branches, tmp_path):
    with editing(branches, tmp_path) as plan:
        replace_body(plan["cases"][0]["variants"][1], "*(volatile int*)8 = 0;")
        plan["models"][0]["probes"][1]["values"][5] += 3
        plan["models"][0]["nodes"][0]["op"] = "Unknown"
    assert subprocess.run(command(tmp_path)).returncode == 1
    results = results_in(tmp_path)
    (model,) = results["models"]
    (mismatch,) = model["mismatches"]
    assert (mismatch["output"], mismatch["wrong"]) == ("strided", 1)
    assert float(mismatch["error"]) == pytest.approx(3, abs=0.05)
    assert model["captured"] and not model["without_graph"]["captured"]
    assert model["without_graph"]["mismatches"] == [mismatch] and model["compute_sanitizer"]
    assert (model["graph"]["nodes"], "conv" in model["graph"]["dot"]) == (4, True)
    assert sorted(edge[:2] for edge in model["graph"]["edges"]) == [[0, 1], [1, 2], [1, 3]]
    assert model["skipped"][0]["name"] == "PyTorch cuDNN"
    assert [row["passed"] for row in results["kernels"]] == [True, False, True, True, True, True]
    bad = results["kernels"][1]
    assert bad["failure"] and not bad["without_graph"]["passed"]
    assert bad["name"] in bad["failure" if results["emulated"] else "compute_sanitizer"]


def test_a_run_that_is_stopped_keeps_its_results_and_resumes(branches, tmp_path):
    shutil.copytree(branches, tmp_path / "pack")
    with subprocess.Popen(command(tmp_path), stderr=subprocess.PIPE, text=True) as run:
        next(line for line in run.stderr if "PyTorch" in line)
        run.terminate()
    first = results_in(tmp_path)
    assert (run.returncode, first["kernels"]) == (143, [])
    assert first["models"][0]["passed"] == {"harness": True}
    again = subprocess.run(command(tmp_path), check=True, capture_output=True, text=True)
    assert "Checking model" not in again.stderr and len(results_in(tmp_path)["kernels"]) == 6

    (tmp_path / "results.json").write_text(text := json.dumps(first | {"pack": "another"}))
    assert subprocess.run(command(tmp_path)).returncode == 2
    assert (tmp_path / "results.json").read_text() == text


@pytest.mark.slow
def test_a_kernel_that_hangs_is_stopped(branches, tmp_path):
    with editing(branches, tmp_path) as plan:
        plan["models"] = []
        replace_body(plan["cases"][0]["variants"][0], 'while (true) asm volatile("");')
    assert subprocess.run(command(tmp_path, "--timeout=30", emulate=True)).returncode == 1
    hung, *others = results_in(tmp_path)["kernels"]
    assert "silent for 30 seconds" in hung["failure"]
    assert [row["passed"] for row in others] == [True] * 5
