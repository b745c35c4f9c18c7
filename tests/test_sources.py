import hashlib
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnx

from models.network import Network
from tests.support import cli_json


class Hub(SimpleHTTPRequestHandler):
    def end_headers(self):
        self.send_header("X-Repo-Commit", "1" * 40)
        self.send_header("ETag", hashlib.sha256(self.path.encode()).hexdigest())
        super().end_headers()


def save_with_data(folder):
    net = Network()
    y = net.layer("MatMul", net.input("x", net.random.random((2, 30), np.float32)), (30, 30))
    folder.mkdir(parents=True)
    path = folder / "model.onnx"
    onnx.save(net.model({"y": y}), path, save_as_external_data=True, location="model.onnx_data")
    assert (folder / "model.onnx_data").stat().st_size
    return path


def test_external_data_comes_from_the_hub_too(tmp_path):
    save_with_data(tmp_path / "hub/org/repo/resolve/main/onnx")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Hub, directory=tmp_path / "hub")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "home"), "no_proxy": "127.0.0.1"}
        source = "hf://org/repo/onnx/model.onnx"
        cli_json("compile", source, "--target", "cpu", "-o", tmp_path / "out", env=env)
        server.shutdown()
    assert cli_json("verify", tmp_path / "out")["passed"]
