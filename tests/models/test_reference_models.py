"""Whole networks. Those kept beside the checkout are skipped where they are absent."""

import numpy as np
import onnx_ir as ir
import pytest

import harness
from harness.ops.nodes import operands
from harness.support.options import ModelOptions
from harness.tools.profile.run import profile
from models.yolo11 import yolo11n_seg
from tests.support import (
    assert_close,
    check_build,
    cli_json,
    cli_verify,
    expected,
    load,
    prepared,
    save,
    shared_model,
)

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
TOKENS = ("input_ids", "attention_mask", "token_type_ids")


def noise(size=640):
    shape = (1, 3, size, size)
    return [{"images": np.random.default_rng(seed).random(shape, np.float32)} for seed in range(2)]


def tinted():
    random = np.random.default_rng(0)
    images = (
        0.5 * random.normal(size=(1, 3, 64, 64)) + random.normal(size=(1, 3, 1, 1))
        for _ in range(24)
    )
    return [{"images": image.astype(np.float32)} for image in images]


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    return save(yolo11n_seg(), tmp_path_factory.mktemp("seeded"))


@pytest.fixture(params=["seeded", pytest.param("exported", marks=pytest.mark.slow)])
def segmenter(request, tmp_path):
    is_ours = request.param == "seeded"
    return request.getfixturevalue("seeded") if is_ours else shared_model("yolo11n-seg", tmp_path)


def assert_whole(report):
    assert [bool(region.engine) for region in report.regions] == [True]
    assert (report.fallback, report.kernels) == ([], None)


def test_the_seeded_network_has_the_real_size_and_moves_with_its_input(seeded):
    assert profile(seeded, ModelOptions()).macs == 4_900_640_000
    (first, first_masks), (second, second_masks) = (expected(seeded, feeds) for feeds in noise())
    change = np.abs(first - second)[0]
    assert change[:4].mean() > 1 and change[4:84].mean() > 0.02
    assert np.abs(first_masks - second_masks).mean() > 0.02


def test_fp32_is_one_engine(segmenter, tmp_path):
    assert_whole(check_build(segmenter, tmp_path, "trt", noise(), 2e-3)[0])


def test_fp16_is_one_engine(segmenter, tmp_path):
    report = harness.compile(segmenter, "trt", tmp_path / "out", precision="fp16")
    assert_whole(report)
    assert_fp16_is_close(report, segmenter)


@pytest.mark.slow
def test_native_fp16_has_few_launches_on_tensor_cores(seeded, tmp_path):
    report = harness.compile(seeded, "cuda", tmp_path / "out", precision="fp16", arch="sm_90")
    kernels = report.kernels
    assert kernels.launches <= 70 and kernels.longest_path <= 52 and kernels.bytes_touched <= 90e6
    assert kernels.tensor_core_flops_share >= 0.95
    assert kernels.spilled_bytes == 0
    assert_fp16_is_close(report, seeded)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ["yolo11n", "yolo-nas-s", "moe-dense", "MiniLM"])
def test_native_cuda_on_other_networks(name, precision, tmp_path):
    if name == "MiniLM":
        model = MINILM
        flags = [f"--shape={x}:1x32" for x in TOKENS]
    else:
        model, flags = (
            shared_model(name, tmp_path),
            ["--shape=images:1x3x160x224"] * (name == "yolo11n"),
        )
    cli_json(
        "compile", model, "--target=cuda", "--precision", precision, "-o", tmp_path / "out", *flags
    )
    assert cli_verify(tmp_path / "out")["passed"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MiniLM", "bert-large"])
def test_a_transformer_is_one_engine(name, tmp_path):
    model = MINILM if name == "MiniLM" else shared_model(name, tmp_path)
    flags = [f"--shape={x}:1x128" for x in TOKENS]
    report = cli_json("compile", model, "--target=trt", "-o", tmp_path / "out", *flags)
    assert ([bool(r["engine"]) for r in report["regions"]], report["fallback"]) == ([True], [])
    assert cli_verify(tmp_path / "out")["passed"]


def assert_fp16_is_close(report, segmenter):
    with load(report) as session:
        for feeds in noise():
            pairs = zip(session.run(None, feeds), expected(segmenter, feeds), strict=True)
            detections, prototypes = (np.abs(got - wanted)[0] for got, wanted in pairs)
            assert detections[:4].mean() <= 0.25 and detections[:4].max() <= 6
            assert detections[4:84].max() <= 0.08 and prototypes.max() <= 0.1


@pytest.mark.parametrize("op", ["Resize", pytest.param("Softmax", marks=pytest.mark.slow)])
def test_mixed_builds_replay_one_graph(segmenter, tmp_path, op):
    report, session = check_build(segmenter, tmp_path, "trt", noise(), 2e-3, exclude=[op])
    assert (len(report.regions), [item.op for item in report.fallback]) == (3, [op, op])
    statistics = session.executor.statistics
    assert (statistics["captures"], statistics["graph_launches"]) == (1, 2)


def test_the_cpu_build(seeded, tmp_path):
    check_build(seeded, tmp_path, "cpu", noise(), 2e-3)


@pytest.mark.parametrize("target", ["trt", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["yolo11n", "yolo-nas-s", "moe-dense"])
def test_exports_that_stock_tvm_splits_or_refuses(name, target, tmp_path):
    feeds = tinted() if name == "moe-dense" else noise()
    shapes = {"images": feeds[0]["images"].shape}
    report, _ = check_build(
        shared_model(name, tmp_path), tmp_path, target, feeds, 2e-3, shapes=shapes
    )
    if target == "trt":
        assert_whole(report)


@pytest.mark.parametrize("target", ["trt", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "share"),
    [("yolo11n-nms", 0.99), pytest.param("maskrcnn-tiny", 0.95, marks=pytest.mark.slow)],
)
def test_detectors_that_tensorrt_alone_refuses(name, share, target, tmp_path):
    report = cli_json(
        "compile", shared_model(name, tmp_path), "--target", target, "-o", tmp_path / "out"
    )
    assert target == "cpu" or report["offloaded_flops_share"] >= share
    assert bool(report["waits"]) == (target == "trt" and name == "maskrcnn-tiny")
    assert cli_verify(tmp_path / "out")["passed"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["moe-if", "moe-sparse", "moe-frozen"])
def test_mixtures_of_experts(name, tmp_path):
    path = shared_model(name, tmp_path)
    report, _ = check_build(path, tmp_path, "cpu", tinted(), 2e-3)
    lost = [finding.missing for finding in report.findings if finding.kind == "frozen_router"]
    assert lost == ([[0, 1], [0, 2, 3, 4, 6, 7]] if name == "moe-frozen" else [])
    assert_whole(check_build(path, tmp_path, "trt", tinted(), 2e-3, dense=True)[0])


def test_no_float64_is_left_in_yolo_nas(tmp_path):
    model, _ = prepared(shared_model("yolo-nas-s", tmp_path))
    types = {value.dtype for node in model.graph for value in (*operands(node), *node.outputs)}
    assert ir.DataType.DOUBLE not in types


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "cuda", "trt"])
def test_a_merged_decoder_generates_through_both_branches(tmp_path, target):
    path = shared_model("whisper-decoder", tmp_path)
    dims = {
        "batch_size": 1,
        "decoder_sequence_length": (1, 8),
        "past_decoder_sequence_length": (0, 63),
    }
    dims |= {"encoder_sequence_length": (1, 1500)}
    with load(harness.compile(path, target, tmp_path / "built", dims=dims)) as session:
        names = [spec.name for spec in session.get_outputs()]
        feeds = {
            x.name: np.zeros((1, 6, 30 * ("encoder" in x.name), 64), "f4")
            for x in session.get_inputs()
            if "past" in x.name
        }
        feeds |= {"input_ids": np.int64([[50, 7, 9]]), "use_cache_branch": np.bool_([False])}
        feeds["encoder_hidden_states"] = (
            np.random.default_rng(0).normal(size=(1, 30, 384)).astype("f4")
        )
        for _ in range(3):
            results = session.run(None, feeds)
            assert_close(results, expected(path, feeds), 1e-3)
            # The branch with a cache gives the encoder's part empty.
            presents = zip(names[1:], results[1:], strict=True)
            feeds |= {
                name.replace("present", "past_key_values"): x for name, x in presents if x.size
            }
            feeds |= {
                "input_ids": results[0][:, -1:].argmax(2),
                "use_cache_branch": np.bool_([True]),
            }
