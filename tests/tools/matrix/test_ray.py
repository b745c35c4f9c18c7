"""A real cluster of two nodes, on loopback."""

import json
import subprocess
import sys
import time

import onnx
import psutil
import pytest

from models.network import Network


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    utilities = pytest.importorskip("ray.cluster_utils")
    # Ray would turn 127.0.0.1 into the address that the network sees.
    node = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.2"}
    started = utilities.Cluster(True, head_node_args=node | {"include_dashboard": False})
    yield started, started.add_node(**node)
    started.shutdown()


def is_compiling(node):
    (raylet,) = node.all_processes["raylet"]
    try:
        family = psutil.Process(raylet.process.pid).children(recursive=True)
        return any("compile" in process.cmdline() for process in family)
    except psutil.Error:
        return False


def test_a_node_that_dies_part_way_loses_no_cell(cluster, tmp_path):
    started, doomed = cluster
    net = Network()
    x = net.input("x", net.random.random((2, 64)).astype("float32"))
    model = net.model({"y": net.layer("MatMul", x, (64, 64))})
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    text = 'targets = ["cpu", "trt"]\nduration = 0.01\nmodels.m.source = "m.onnx"'
    (tmp_path / "matrix.toml").write_text(text)
    deadline = time.monotonic() + 120
    words = ["matrix", tmp_path / "matrix.toml", "-o", tmp_path / "out", "--ray", started.address]
    with subprocess.Popen(
        [sys.executable, "-m", "harness", *words, "--json"], stdout=subprocess.PIPE
    ) as run:
        while not is_compiling(doomed):
            assert run.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        # The workers have their own copies by now, and need no disk of ours.
        (tmp_path / "m.data").unlink()
        started.remove_node(doomed, allow_graceful=False)
        cells = json.loads(run.communicate(timeout=600)[0])["cells"]
    assert [(cell["status"], cell["error"]) for cell in cells] == [("pass", None)] * 2
