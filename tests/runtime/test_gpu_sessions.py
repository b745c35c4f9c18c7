import importlib.util
import subprocess
import sys

import pytest

import harness
from tests.runtime.gpu_programs import SIZE
from tests.support import ROOT, save

needs_pytorch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


@pytest.fixture(scope="module")
def negation(tmp_path_factory):
    folder = tmp_path_factory.mktemp("negation")
    path = save(f"g (float[{SIZE}] x) => (float[{SIZE}] y) {{ y = Neg(x) }}", folder)
    return harness.compile(path, "cuda", folder / "out", arch="sm_80").artifact


@pytest.mark.parametrize(
    "program",
    [
        "the_current_device_is_kept",
        "dropped_results_are_reused_and_kept_ones_are_not",
        "reuse_waits_for_the_consumer",
        "calls_chain_on_the_callers_stream",
        "threads_have_their_own_contexts",
        "a_forked_child_gets_an_error",
        "shared_memory_needs_no_transfers",
        "separate_memory_needs_two_transfers",
        "an_older_gpu_or_driver_is_refused",
        pytest.param("results_go_to_pytorch_and_back", marks=[pytest.mark.gpu, needs_pytorch]),
    ],
)
def test_in_its_own_process(negation, program):
    command = [sys.executable, "-m", "tests.runtime.gpu_programs", program, negation]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
