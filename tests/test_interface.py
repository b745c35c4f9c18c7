"""What programs may rely on, and the rules that keep the package light."""

import inspect
import subprocess
import sys

import harness


def test_public_names():
    assert {"compile", "load", "partition_for_tensorrt", "HarnessError"} <= set(harness.__all__)
    assert all(hasattr(harness, name) for name in harness.__all__)
    assert list(inspect.signature(harness.compile).parameters)[:3] == ["model", "target", "output"]
    assert {"threads", "device", "emulate"} <= inspect.signature(harness.load).parameters.keys()


def modules_after(code):
    script = f"import sys; {code}; print(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_the_command_line_starts_without_heavy_imports():
    assert not {"numpy", "onnx", "tvm"} & set(modules_after("import harness.cli"))


def test_running_needs_no_compiler_and_no_onnx(cpu_artifact):
    loaded = modules_after(f"import harness; harness.load({cpu_artifact!r})")
    assert not {"tvm", "onnx", "onnxruntime"} & set(loaded)
