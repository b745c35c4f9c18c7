"""Files that must be refused by name, and untidy ones that must just work."""

import itertools
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper

import harness
from harness import InputError
from harness.artifact.store import Artifact, require_replaceable
from harness.support.arrays import read_arrays
from harness.support.staging import staged_folder
from harness.tools.verify.reference import Reference
from harness.tools.verify.run import verify
from harness.tools.verify.runner import Runner
from harness.tools.verify.tolerance import Tolerance
from tests.support import parse, prepared, save

HEAD = "g (float[2] x) => (float[2] y)"


def with_functions(bodies):
    functions = "".join(
        f'<domain: "f", opset_import: ["" : 17, "f" : 1]> F{n} (a) => (b) {{ {body} }}\n'
        for n, body in enumerate(bodies)
    )
    model = parse(f"{HEAD} {{ y = f.F0(x) }}\n{functions}")
    model.opset_import.add(domain="f", version=1)
    return model


def custom():
    model = parse(f"{HEAD} {{ y = acme.Warp(x) }}")
    model.opset_import.add(domain="acme", version=1)
    return model


def external(location):
    model = parse(f"{HEAD} <float[2] w = {{1, 2}}> {{ y = Add(x, w) }}")
    (weight,) = model.graph.initializer
    weight.ClearField("float_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value=location)
    return model


def short_weight():
    model = parse(f"{HEAD} <float[2] w = {{1, 2}}> {{ y = Add(x, w) }}")
    model.graph.initializer[0].float_data.pop()
    return model


def fan(n):
    return (
        " ".join(f"t{i + 1} = f.F{n + 1}({f't{i}' if i else 'a'})" for i in range(9))
        + " b = Neg(t9)"
    )


REFUSED = {
    "custom operator": custom,
    "cycle": lambda: parse(f"{HEAD} {{ a = Add(x, y)  y = Neg(a) }}"),
    "nothing in it produces": lambda: parse(f"{HEAD} {{ y = Add(x, z) }}"),
    "Warp.*not implemented": lambda: parse(f"{HEAD} {{ y = Warp(x) }}"),
    "missing or cut short": lambda: external("absent.data"),
    "outside": lambda: external("../secret.data"),
    "calls itself": lambda: with_functions(["b = f.F0(a)"]),
    "over 500,000 nodes": lambda: with_functions([*map(fan, range(9)), "b = Neg(a)"]),
    "'w'": short_weight,
    "elements": lambda: parse("g (float[65536,65536] x) => (float[65536,65536] y) { y = Neg(x) }"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause_and_leaves_nothing(tmp_path, cause):
    (tmp_path / "secret.data").write_bytes(bytes(8))
    (folder := tmp_path / "models").mkdir()
    (path := folder / "m.onnx").write_bytes(REFUSED[cause]().SerializeToString())
    with pytest.raises(InputError, match=cause):
        harness.compile(path, "cpu", folder / "out")
    assert list(folder.iterdir()) == [path]


def test_nested_loops_are_not_unrolled_without_end(tmp_path):
    body = "v4 = Neg(u4)"
    for n in range(4, 0, -1):
        head = f"b (int64 i{n}, bool c{n}, float[2] u{n}) => (bool d{n}, float[2] v{n})"
        given, result = (f"u{n - 1}", f"v{n - 1}") if n > 1 else "xy"
        body = f"{head} {{ d{n} = Identity(c{n}) {body} }}"
        body = f"{result} = Loop<body = {body}>(count, , {given})"
    model, diagnostics = prepared(save(f"{HEAD} <int64 count = {{64}}> {{ {body} }}", tmp_path))
    assert {finding.kind for finding in diagnostics.findings} == {"not_unrolled"}
    assert [node.op_type for node in model.graph] == ["Loop"]


def test_an_untidy_model_just_works(tmp_path):
    odd = ["in put:0", "名前/é", "a,b", "out=put"]
    nodes = [helper.make_node("Exp", [a], [b], "same") for a, b in itertools.pairwise(odd)]
    first, last = (helper.make_tensor_value_info(name, 1, [2, 3]) for name in (odd[0], odd[-1]))
    stale = [
        helper.make_tensor_value_info(odd[1], 7, [9]),
        helper.make_tensor_value_info(odd[2], 1, [5, 5]),
    ]
    graph = helper.make_graph(nodes[::-1], "g", [first], [last], value_info=stale)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    report = harness.compile(save(model, tmp_path, "my modèle.onnx"), "cpu", tmp_path / "out put é")
    feeds = {odd[0]: np.linspace(-1, 0, 12, dtype=np.float32).reshape(6, 2).T[:, ::2]}
    runner = Runner.of("build", harness.load(report))
    assert verify(runner, Reference.of(Artifact.open(report)), Tolerance("fp32"), [feeds]).passed


def test_a_kill_leaves_the_old_artifact(small_model, tmp_path):
    harness.compile(small_model, "cpu", out := tmp_path / "out")
    script = (
        "import os, pathlib, sys; from harness.support.staging import staged_folder\n"
        "with staged_folder(pathlib.Path(sys.argv[1]), print) as folder:\n"
        "    (folder / 'model.so').write_text('half'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, out]).returncode == -signal.SIGKILL
    assert harness.load(out).get_outputs() and list(tmp_path.glob(".out.*"))
    harness.compile(small_model, "cpu", out)
    assert not list(tmp_path.glob(".out.*"))


def test_two_builds_at_once_leave_one_whole(cpu_artifact, trt_artifact, tmp_path):
    def write(source):
        with staged_folder(tmp_path / "out", require_replaceable) as folder:
            subprocess.run(["cp", "-r", f"{source}/.", folder], check=True)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, [cpu_artifact, trt_artifact] * 20))
    assert Artifact.open(tmp_path / "out").manifest.target in ("cpu", "trt")
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


def test_pickled_inputs_are_refused(tmp_path):
    np.savez(tmp_path / "in.npz", x=np.array([os.getpid], object))
    with pytest.raises(InputError, match="pickle"):
        read_arrays(tmp_path / "in.npz")


def test_an_unsupported_tvm_is_refused_with_the_cure(small_model, tmp_path):
    (other := tmp_path / "apache_tvm-0.26.0.dist-info").mkdir()
    (other / "METADATA").write_text("Name: apache-tvm\nVersion: 0.26.0\n")
    command = [
        sys.executable,
        "-m",
        "harness",
        "compile",
        small_model,
        "--target=cpu",
        "-o",
        tmp_path / "out",
    ]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert result.returncode == 3 and "pip install apache-tvm==" in result.stderr
