import shutil

import numpy as np
import onnx
import pytest

from harness.support.machine import find_gpu
from harness.support.outputs import ARTIFACT_NAMES, DUMP_NAMES
from tests.support import assert_close, cli, cli_json, expected, save

no_gpu = pytest.mark.skipif(find_gpu() is not None, reason="it shows what happens with no GPU")


def test_compile_reports_in_json_and_dumps_its_stages(small_model, tmp_path):
    flags = "--target", "trt", "--exclude", "Resize", "--dump", "stages"
    report = cli_json("compile", small_model, *flags, cwd=tmp_path)
    artifact = tmp_path / report["artifact"]
    assert report["artifact"] == "build/small-trt"
    assert all(
        (artifact / r[key]).is_file() for r in report["regions"] for key in ("onnx", "engine")
    )
    assert [sorted(item) for item in report["fallback"]] == [["node", "op", "reason"]]
    assert report["offloaded_flops_share"] == 1  # A nearest Resize has no FLOPs.
    assert {"cubin", "launches", "tensor_core_flops_share"} <= report["kernels"].keys()
    assert {"import", "tensorrt"} <= report["seconds"].keys()
    dumped = [path.name for path in (tmp_path / "stages").iterdir()]
    assert len(dumped) == 4 and all(map(DUMP_NAMES.fullmatch, dumped))
    assert all(ARTIFACT_NAMES.fullmatch(path.name) for path in artifact.iterdir())


def test_run(mixed_artifact, small_model, tmp_path):
    feeds = {"x": np.random.default_rng(0).random((1, 3, 8, 8), np.float32)}
    np.savez(tmp_path / "in.npz", **feeds)
    result = cli(
        "run", mixed_artifact, "--inputs", "in.npz", "-o", "out.npz", "--emulate", cwd=tmp_path
    )
    assert "(emulated)" in result.stdout
    written = np.load(tmp_path / "out.npz")
    assert_close([written["scores"], written["features"]], expected(small_model, feeds))


def test_verify_states_its_proof(cpu_artifact, trt_artifact):
    assert cli_json("verify", cpu_artifact)["proof"] == ["run on the CPU"]
    result = cli_json("verify", trt_artifact, "--emulate")
    assert (result["passed"], result["proof"]) == (True, ["emulated", "engine built"])


def test_verify_follows_constants_cuts_and_a_moved_model(tmp_path):
    text = "g (float[N,4] x, float k) => (float[N,4] y) { scaled = Mul(x, k)  y = Exp(scaled) }"
    path, out = save(text, tmp_path), tmp_path / "out"
    flags = "--shape", "x:2x4", "--const", "k=3", "--outputs", "scaled"
    assert "Built" in cli("compile", path, "--target", "cpu", "-o", out, *flags).stdout
    assert [output["name"] for output in cli_json("verify", out)["outputs"]] == ["scaled"]
    moved = shutil.move(path, tmp_path / "moved.onnx")
    assert "--model" in cli_json("verify", out, status=2)["error"]
    assert cli_json("verify", out, "--model", moved)["passed"]
    other = save(text.replace("Mul", "Add"), tmp_path, "other.onnx")
    assert not cli_json("verify", out, "--model", other, status=1)["passed"]
    assert cli_json("verify", out, "--model", other, "--atol", "10")["passed"]


def test_verify_warns_of_a_reference_that_does_not_move(tmp_path):
    path = save("g (float[4] x) => (float[4] y) { y = Sub(x, x) }", tmp_path)
    cli("compile", path, "--target", "cpu", "-o", tmp_path / "out", check=True)
    assert "does not move with the input" in cli("verify", tmp_path / "out").stderr


@no_gpu
def test_bench_names_what_it_could_not_run(cpu_artifact, trt_artifact):
    result = cli_json("bench", cpu_artifact, trt_artifact, "--duration", "0.05", "--threads", "1")
    timed, skipped = ([item["name"] for item in result[key]] for key in ("timings", "skipped"))
    assert timed[:2] == [cpu_artifact, "ONNX Runtime CPU"] and "OpenVINO CPU" in timed + skipped
    assert [name for name in skipped if not name.startswith("OpenVINO CPU")] == [
        trt_artifact,
        *("ONNX Runtime CUDA", "ONNX Runtime TensorRT", "TensorRT alone"),
    ]
    assert "no latency" in cli_json("bench", trt_artifact, status=3)["error"]


def test_simplify_counts_and_checks(tmp_path):
    text = """g (float[N,4] x) => (float[?,?] y) <int64[2] sizes = {2, 2}> {
        s = Shape(x)  r = Reshape(x, s)  a, b = Split<axis=1>(r, sizes)  y = Mul(a, b) }"""
    out = tmp_path / "simple.onnx"
    result = cli_json(
        "simplify", save(text, tmp_path), "-o", out, "--shape", "x:3x4", "--break-cycles"
    )
    assert result["before"] == {"Shape": 1, "Reshape": 1, "Split": 1, "Mul": 1}
    assert (result["after"], result["check"]["passed"]) == ({"Slice": 2, "Mul": 1}, True)
    onnx.checker.check_model(out, full_check=True)


def test_errors_are_short_unless_asked(tmp_path):
    arguments = "compile", tmp_path / "absent.onnx", "--target", "cpu"
    short, long = cli(*arguments), cli(*arguments, "--verbose")
    assert (short.returncode, short.stdout) == (2, "")
    assert short.stderr.startswith("error: There is no model file") and "Traceback" in long.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["compile", "m.onnx"], "--target"),
        (["run", "--no-such-flag"], "--no-such-flag"),
        (["bench", "built", "--threads", "many"], "--threads"),
        (["compyle"], "compyle"),
    ],
)
def test_usage_errors_obey_json(arguments, cause):
    result, plain = cli_json(*arguments, status=2), cli(*arguments)
    assert cause in result["error"] and result["exit_status"] == 2
    assert (plain.returncode, plain.stdout) == (2, "") and cause in plain.stderr


def test_help_and_version():
    assert "compile" in cli("--help", check=True).stdout and cli("--version", check=True).stdout
    assert cli().returncode == 2 and "Commands" in cli().stderr


def test_doctor():
    assert "TensorRT-RTX" in cli("doctor", check=True).stdout
