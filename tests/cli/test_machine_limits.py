"""Commands on a machine with too little memory, or with a cache that cannot be written."""

import os
import resource

import numpy as np
import pytest

import harness
from harness.errors import explaining_out_of_memory
from tests.support import cli, cli_json, save

HUGE = "float[46000,46000]"  # 8.5 GB
EXPAND = f"g (float[1] x) => ({HUGE} y) <int64[2] s = {{46000, 46000}}> {{ y = Expand(x, s) }}"


def limit_memory():
    resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30))
    # Each thread reserves addresses too.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])


@pytest.mark.parametrize("allocator", ["numpy", "ONNX Runtime", "TVM"])
def test_out_of_memory_exits_3(tmp_path, allocator):
    text = f"g ({HUGE} x) => ({HUGE} y) {{ y = Neg(x) }}" if allocator == "numpy" else EXPAND
    arguments = ["simplify", path := save(text, tmp_path)]
    if allocator == "TVM":
        np.savez(inputs := tmp_path / "in.npz", x=np.float32([1]))
        built = harness.compile(path, "cpu", tmp_path / "built").artifact
        arguments = ["run", built, "--inputs", inputs]
    result = cli_json(*arguments, "-o", tmp_path / "out", status=3, preexec_fn=limit_memory)
    assert result["error"].startswith("Out of memory") and not (tmp_path / "out").exists()


def test_out_of_memory_is_a_machine_error_and_still_a_memory_error():
    with pytest.raises(harness.MachineError) as caught, explaining_out_of_memory():
        np.empty(1 << 60, np.uint8)
    assert isinstance(caught.value, MemoryError)


def test_a_name_is_not_taken_for_a_lack_of_memory(tmp_path):
    with pytest.raises(harness.InputError, match="no model file"):
        harness.compile(tmp_path / "out of memory.onnx", "cpu")


@pytest.mark.parametrize(
    ("target", "flags"),
    [("cpu", []), ("cpu", ["--no-cache"]), ("cuda", ["--no-cache"]), ("trt", ["--no-cache"])],
)
def test_an_unwritable_cache_stops_no_build(tmp_path, target, flags):
    (tmp_path / "file").touch()  # Not even root can make a folder under it.
    (temporary := tmp_path / "tmp").mkdir()
    variables = {"XDG_CACHE_HOME": tmp_path / "file" / "cache", "TMPDIR": temporary}
    variables = os.environ | variables | {"HARNESS_NO_CACHE": ""}
    path = save("g (float[2] x) => (float[2] y) { y = Neg(x) }", tmp_path)
    result = cli("compile", path, "--target", target, "-o", tmp_path / "out", *flags, env=variables)
    assert result.returncode == 0, result.stderr
    if target == "cpu":
        assert cli_json("verify", tmp_path / "out", env=variables)["passed"]
    assert not list(temporary.glob("harness*"))
