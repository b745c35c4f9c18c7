"""No output replaces what a command needs, and links, devices and pipes are written through."""

import io
import json
import os
import shlex
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import harness
from harness.cli.app import app
from harness.frontend import storage
from tests.support import expected, parse

X = np.float32([1, 2, 3, 4])
RUN = "run built --inputs in.npz -o"
COMPILE = "compile m.onnx --target cpu"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A model that triples its input, with external data, an artifact and inputs."""
    folder = tmp_path_factory.mktemp("outputs")
    model = parse("g (float[4] x, float k) => (float[4] y) { s = Mul(x, w)  y = Mul(s, k) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(4, 3, np.float32), "w"))
    settings = {"save_as_external_data": True, "location": "m.onnx.data", "size_threshold": 0}
    onnx.save(model, folder / "m.onnx", **settings)
    harness.compile(folder / "m.onnx", "cpu", folder / "built", constants={"k": 1})
    np.savez(folder / "in.npz", x=X)
    np.save(folder / "k.npy", np.float32(1))
    return folder


@pytest.fixture
def folder(original, tmp_path, monkeypatch):
    """A copy of it, as the working directory."""
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)
    record = tmp_path / "built" / "build.json"
    record.write_text(record.read_text().replace(str(original), str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def invoke(line):
    result = CliRunner().invoke(app, [*shlex.split(line), "--json"])
    return result.exit_code, json.loads(result.stdout)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("preparation", "line"),
    [
        *(("", f"{RUN} {name}") for name in ("m.onnx", "m.onnx.data", "in.npz")),
        *(("", f"{RUN} built/{name}") for name in ("model.so", "manifest.json", "build.json")),
        ("", f"{RUN} absent/../m.onnx"),
        ("ln -s m.onnx link", f"{RUN} link"),
        ("ln built/constants.npz link", f"{RUN} link"),
        ("ln -s built link", f"{RUN} link/model.so"),
        *(("", f"simplify m.onnx -o {name}") for name in ("m.onnx", "m.onnx.data")),
        ("", "simplify m.onnx --inputs in.npz -o in.npz"),
        ("", "simplify m.onnx --const k=k.npy -o k.npy"),
        ("mv m.onnx renamed.onnx", "simplify renamed.onnx -o m.onnx"),
        ("ln -s m.onnx out.onnx.data", "simplify m.onnx -o out.onnx"),
        *(("", f"profile m.onnx {flag} m.onnx.data") for flag in ("--csv", "--html")),
        ("", "profile m.onnx --inputs in.npz --csv in.npz"),
        ("", "profile m.onnx --csv report --html ./report"),
        ("ln -s report link", "profile m.onnx --csv report --html link"),
        *(("", f"{COMPILE} -o new --html {name}") for name in ("m.onnx", "m.onnx.data", "new")),
        ("", f"{COMPILE} -o new --html new/manifest.json"),
        ("", f"{COMPILE} --html build/m-cpu/weights.bin"),
        ("", f"{COMPILE} -o new/inner --html new"),
        ("", f"{COMPILE} -o new --dump new/stages"),
        ("", f"{COMPILE} -o new --dump stages --html stages/2-imported.py"),
        ("", f"{COMPILE} -o built --inputs built/constants.npz"),
        ("mv m.onnx 1-static.onnx", "compile 1-static.onnx --target cpu --dump ."),
        ("ln -s m.onnx.data 1-static.onnx.data", f"{COMPILE} --dump ."),
        ("mv m.onnx piece.onnx", "debug piece.onnx --target cpu -o ."),
        ("mv in.npz piece-inputs.npz", "debug m.onnx --target cpu --inputs piece-inputs.npz -o ."),
        ("", "bundle built -o built"),
        ("mkdir old && mv in.npz old", "bundle built --inputs old/in.npz -o old"),
        (
            "mkdir cells && mv m.onnx results.md && "
            """printf 'targets = ["cpu"]\\nmodels.m.source = "results.md"' > matrix.toml""",
            "matrix matrix.toml -o .",
        ),
    ],
)
def test_an_output_that_would_replace_something_is_refused_before_any_work(
    folder, preparation, line
):
    subprocess.run(preparation, shell=True, check=True)
    before = contents(folder)
    status, result = invoke(line)
    assert status == 2 and "replace" in result["error"]
    assert contents(folder) == before


def test_the_python_interface_refuses_them_too(trt_artifact, tmp_path):
    built = Path(shutil.copytree(trt_artifact, tmp_path / "built"))
    before = contents(built)
    with pytest.raises(harness.InputError, match=r"would replace .*region0\.onnx"):
        harness.compile(built / "regions" / "region0.onnx", "cpu", built)
    assert contents(built) == before


@pytest.mark.parametrize("line", [f"{RUN} .", f"{RUN} in.npz/out", f"{COMPILE} -o in.npz"])
def test_an_output_of_the_wrong_kind_is_bad_input(folder, line):
    assert invoke(line)[0] == 2


def test_a_report_may_go_into_the_new_artifact(folder):
    assert invoke(f"{COMPILE} --const k=2 -o new --html new/report.html")[0] == 0
    assert "<html" in Path("new/report.html").read_text() and harness.load("new").get_outputs()


@pytest.mark.parametrize("exists", [True, False])
def test_a_symbolic_link_is_written_through(folder, exists):
    Path("elsewhere").mkdir()
    for name in ("out.npz", "out.onnx"):
        Path(name).symlink_to(target := Path("elsewhere", name))
        if exists:
            target.touch(0o600)
    assert invoke(f"{RUN} out.npz")[0] == invoke("simplify m.onnx --const k=1 -o out.onnx")[0] == 0
    assert Path("out.npz").is_symlink() and Path("out.onnx").is_symlink()
    assert np.load("elsewhere/out.npz")["y"].tolist() == [3, 6, 9, 12]
    assert expected(Path("elsewhere/out.onnx"), {"x": X})[0].tolist() == [3, 6, 9, 12]
    assert len(list(Path("elsewhere").iterdir())) == 2
    assert not exists or stat.S_IMODE(Path("out.npz").stat().st_mode) == 0o600


def test_a_pipe_is_written_through(folder):
    def received(line):
        # Each output fits in the pipe's buffer, so the command ends before it is read.
        with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
            assert invoke(f"{line} pipe")[0] == 0
            return reader.read()

    os.mkfifo("pipe")
    assert np.load(io.BytesIO(received(RUN)))["y"].tolist() == [3, 6, 9, 12]
    assert onnx.load_from_string(received("simplify m.onnx -o")).graph.output[0].name == "y"
    assert b"Mul" in received("profile m.onnx --csv")
    assert Path("pipe").is_fifo()


def test_a_device_is_written_through(folder):
    controller, terminal = os.openpty()
    assert invoke(f"profile m.onnx --csv {os.ttyname(terminal)}")[0] == 0
    assert Path(os.ttyname(terminal)).is_char_device() and os.read(controller, 4) == b"node"
    os.close(controller)
    os.close(terminal)


def test_weights_cannot_go_beside_a_pipe(folder, monkeypatch):
    monkeypatch.setattr(storage, "LARGEST_INLINE_BYTES", 0)
    os.mkfifo("pipe")
    status, result = invoke("simplify m.onnx -o pipe")
    assert status == 2 and "pipe.data" in result["error"]


@pytest.mark.parametrize("redirection", ["| cat > out.npz", "> out.npz"])
def test_an_output_on_stdout_is_not_mixed_with_the_report(folder, redirection):
    line = f"{shlex.quote(sys.executable)} -m harness {RUN} /dev/fd/1 {redirection}"
    result = subprocess.run(line, shell=True, capture_output=True, text=True, check=True)
    assert "Wrote y" in result.stderr and b"Wrote" not in Path("out.npz").read_bytes()
    assert np.load("out.npz")["y"].tolist() == [3, 6, 9, 12]
