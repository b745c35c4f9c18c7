from pathlib import Path

import pytest
from hypothesis import given, settings

import harness
from harness.machine import find_gpu
from tests.compiler.networks import networks
from tests.support import check_build, save


@settings(max_examples=4)
@given(networks(depth=8))
def test_random_networks(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("network")
    check_build(save(model, folder), folder, "cuda", tolerance=2e-4)


def test_fp16_ships_machine_code_and_counts_its_launches(small_model, tmp_path):
    options = {"precision": "fp16", "arch": "sm_89", "tolerance": 2e-2}
    report, session = check_build(small_model, tmp_path, "cuda", **options)
    assert Path(report.artifact, report.kernels.cubin).read_bytes()[:4] == b"\x7fELF"
    assert ".target sm_89" in Path(report.artifact, "kernels.ptx").read_text()
    # Once to warm up, and once to record the graph.
    assert session.executor.statistics["kernel_launches"] == 2 * report.kernels.launches


@pytest.mark.skipif(find_gpu() is not None, reason="the default is then the GPU's own")
def test_the_default_architecture_is_announced(small_model):
    report = harness.compile(small_model, "cuda", dry_run=True)
    assert report.arch == "sm_80" and "sm_80 and later" in report.findings[0].message
    with pytest.raises(harness.InputError, match="has no sm_99"):
        harness.compile(small_model, "cuda", arch="sm_99")
