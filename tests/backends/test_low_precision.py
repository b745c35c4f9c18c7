"""Integer, BF16 and packed kernels. With scales that are powers of two, results are exact."""

import json
import subprocess
from collections import Counter
from functools import partial
from itertools import permutations
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import harness
from benchmarks.random_graphs.check import check, check_quantised_ranged
from benchmarks.random_graphs.quantised import (
    QuantisedNetwork,
    case_at,
    generate_quantised,
    with_named_sizes,
)
from harness.artifact.store import Artifact
from harness.backends.cpu.target import choose_cpu
from harness.support.machine import cpu_features, find_gpu
from harness.tools.bundle.write import write_bundle
from harness.tools.verify.run import verify_artifact
from harness.tools.verify.runner import Runner
from harness.tools.verify.tolerance import Tolerance
from models.network import Network
from tests.c_builds import QEMU, built, needs_cross_tools
from tests.support import assert_close, check_build, cli_verify, expected, load, random_feeds, save

slow = pytest.mark.slow
TARGETS = ["cpu", "trt", pytest.param("cuda", marks=slow)]
BFLOAT16 = ir.DataType.BFLOAT16.numpy()


def kernels(report):
    return list(json.loads(Path(report, "kernels.json").read_text()))


def region(report):
    (only,) = report.regions
    assert only.engine and not report.fallback
    return onnx.load(Path(report, only.onnx)).graph


def stored_types(graph):
    return {onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in graph.initializer}


def verified(report, change=lambda y: y):
    with load(report) as session:
        runner = Runner("build", lambda feeds: list(map(change, session.run(None, feeds))))
        artifact = Artifact.open(report)
        return verify_artifact(
            runner, artifact, None, Tolerance(artifact.manifest.precision)
        ).passed


def skip_unless_it_runs_here(arch):
    if not cpu_features() >= set(choose_cpu(arch).all_features):
        pytest.skip(f"this CPU is no {arch}")


@pytest.mark.parametrize(
    ("target", "arch", "seeds"),
    [
        ("cpu", None, range(6)),
        ("cpu", "x86-64-v3", [6, 7]),
        ("cuda", "sm_90", [3]),
        ("trt", "sm_89", range(3)),
        *(
            pytest.param("cpu", f"x86-64-{name}", range(10, 22), marks=slow)
            for name in ("v2", "v3", "v3+vnni", "v4", "v4+vnni", "v4+bf16")
        ),
        *(pytest.param("cuda", arch, range(8), marks=slow) for arch in ("sm_75", "sm_89")),
        pytest.param("trt", "sm_86", range(3, 12), marks=slow),
    ],
)
def test_random_networks_match_to_the_bit(tmp_path, target, arch, seeds):
    if target == "cpu":
        skip_unless_it_runs_here(arch)
    for seed in seeds:
        assert (
            check(generate_quantised(seed), target, arch, target != "cpu", tmp_path / str(seed))
            == 0
        )


@pytest.mark.parametrize(
    "target", ["cpu", pytest.param("trt", marks=slow), pytest.param("cuda", marks=slow)]
)
def test_ranges(tmp_path, target):
    emulate = target != "cpu" and not find_gpu()
    assert check_quantised_ranged(generate_quantised(2), target, None, emulate, tmp_path, 0) == (
        0,
        4,
    )


def extreme_layers(shape=(1, 96, 9, 70)):
    """Pairs of products that overflow 16 bits, on either side of every zero point."""
    net = QuantisedNetwork()
    x, outputs = net.input("x", np.zeros(shape, np.float32)), {}
    weights = net.random.choice(np.int8([127, 127, -128]), (20, shape[1], 3, 3))
    for n, zero in enumerate((np.uint8(0), np.uint8(255), np.int8(-128), np.int8(0))):
        rounded = net.rounded(x, (np.float32(1 / 256), zero))
        floats = net.op("DequantizeLinear", weights, 0.5, np.int8(0))
        outputs[f"y{n}"] = net.op("Conv", rounded, floats, pads=[1, 0, 0, 2])
    rows = net.op("Transpose", net.op("Mul", x, 1.125), perm=[0, 2, 3, 1])
    # Its sums must fit 24 bits, or their last bit would depend on how an instruction rounds.
    matrix = weights[..., 0, 0].T // 8 / np.float32(8)
    outputs["rows"] = net.op("MatMul", net.in_bfloat16(rows), matrix)
    return case_at(net.model(outputs), shape, net.random)


@pytest.mark.parametrize("arch", [None, "x86-64-v3"])
def test_no_dot_product_saturates(tmp_path, arch):
    skip_unless_it_runs_here(arch)
    assert check(extreme_layers(), "cpu", arch, False, tmp_path) == 0
    assert sum("int" in name for name in kernels(tmp_path / "artifact")) == 4


@pytest.mark.parametrize(
    "arch", ["x86-64-v3", *(pytest.param(f"x86-64-{x}", marks=slow) for x in ("v2", "v4"))]
)
@pytest.mark.parametrize(("channels", "by_winograd"), [(114, True), (116, False)])
def test_winograd_on_integers_is_exact_up_to_its_bound(tmp_path, arch, channels, by_winograd):
    """Sums of 114 channels stay just under 2 ** 25. Even weights keep them exact in float32."""
    skip_unless_it_runs_here(arch)
    net, shape = QuantisedNetwork(), (2, channels, 23, 26)
    x = net.input("x", np.zeros(shape, np.float32))
    weights = net.random.choice(np.int8([126, -128]), (44, channels, 3, 3))
    weights[:2] = -128
    floats = net.op("DequantizeLinear", weights, 0.5, np.int8(0))
    # One image is the largest everywhere; the other alternates, which the transform enlarges most.
    signs = np.float32([1, 1, -1, -1] * 7)
    pattern = np.stack([np.ones(shape[2:]), np.outer(signs[:23], signs[:26])])[:, None]
    x = net.op("Add", net.op("Mul", x, 1 / 4), pattern.astype(np.float32) * 1.5)
    outputs = {
        f"y{n}": net.op(
            "Conv", net.rounded(x, (np.float32(1 / 256), zero)), floats, pads=[1, 0, 1, 2]
        )
        for n, zero in enumerate((np.uint8(0), np.int8(127)))
    }
    assert check(case_at(net.model(outputs), shape, net.random), "cpu", arch, False, tmp_path) == 0
    assert any("winograd" in name for name in kernels(tmp_path / "artifact")) == by_winograd


@pytest.mark.parametrize("arch", [None, "x86-64-v3"])
def test_winograd_on_integers_takes_ranges_and_a_computed_zero_point(tmp_path, arch):
    skip_unless_it_runs_here(arch)
    net, shape = QuantisedNetwork(), (1, 128, 48, 48)
    x = net.input("x", np.ones(shape, np.float32))
    codes, _, zero = net.ops("DynamicQuantizeLinear", [x], 3)
    weights = net.random.integers(-20, 20, (104, 128, 3, 3), np.int8)
    sums = net.op("ConvInteger", codes, weights, zero, pads=[1] * 4)
    model = net.model({"y": net.op("Mul", net.op("Cast", sums, to=1), 0.5)})
    path = save(with_named_sizes(model), tmp_path)
    dims = {"batch": 1, "height": (1, 48, 48), "width": (1, 48, 48)}
    report = harness.compile(path, "cpu", tmp_path / "out", arch=arch, dims=dims)
    assert arch is None or any("winograd" in name for name in kernels(report))
    with load(report) as session:
        for size in ((1, 1), (5, 6), (3, 11), (47, 30)):
            feeds = {"x": net.random.normal(1, 1, (1, 128, *size)).astype(np.float32)}
            assert_close(session.run(None, feeds), expected(path, feeds), 0)


@slow
@needs_cross_tools
@pytest.mark.parametrize("arch", ["aarch64", "aarch64+bf16+dotprod"])
def test_aarch64_under_qemu(tmp_path, arch):
    for n, case in enumerate([extreme_layers(), *map(generate_quantised, range(5))]):
        report = harness.compile(save(case.model, tmp_path), "cpu", tmp_path / "built", arch=arch)
        assert n or report.arch == arch
        write_bundle(
            report.artifact, bundle := tmp_path / f"bundle{n}", None, case.feeds[:1], None, "c"
        )
        np.save(tmp_path / "x.npy", case.feeds[0]["x"])
        command = built(bundle) / "harness-run", bundle / "artifact", f"--input=x={tmp_path}/x.npy"
        command += "--output-dir", tmp_path / "results"
        subprocess.run([*QEMU, *command], check=True)
        results = [np.load(tmp_path / "results" / f"{n}.npy") for n in range(len(case.expected))]
        assert_close(results, [runs[0] for runs in case.expected.values()], 0)
        if n == 0 and "+" in arch:
            older = subprocess.run(
                [*QEMU, "-cpu", "cortex-a53", *command], capture_output=True, text=True
            )
            assert "needs a CPU with bf16, asimddp" in older.stderr


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=slow)])
def test_a_wide_dilation_and_an_image_of_many_blocks(tmp_path, target):
    net, shape = QuantisedNetwork(), (1, 40, 61, 150)
    x = net.rounded(net.input("x", np.ones(shape, np.float32)), (np.float32(1 / 64), np.uint8(9)))
    floats = net.op(
        "DequantizeLinear", net.random.integers(-9, 9, (24, 40, 3, 3), np.int8), 0.5, np.int8(0)
    )
    outputs = {f"y{n}": net.op("Conv", x, floats, dilations=[n, n], pads=[n] * 4) for n in (1, 36)}
    assert (
        check(
            case_at(net.model(outputs), shape, net.random), target, None, target != "cpu", tmp_path
        )
        == 0
    )


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=slow)])
def test_rounded_attention_weights_are_rounded(tmp_path, target):
    text = """g (float[2,40,16] q, float[2,16,40] k, float[2,40,16] v) => (float[2,40,16] y)
        <float s = {0.125}, uint8 z = {0}> {
        scores = MatMul(q, k)  p = Softmax(scores)  a = QuantizeLinear(p, s, z)
        b = DequantizeLinear(a, s, z)  y = MatMul(b, v) }"""
    check_build(save(text, tmp_path), tmp_path, target)


def test_an_artifact_needs_only_the_extensions_that_it_uses(tmp_path):
    def needed(model):
        report = harness.compile(
            save(model, tmp_path), "cpu", tmp_path / "out", arch="x86-64-v4+vnni+bf16"
        )
        features = json.loads(Path(report, "manifest.json").read_text())["host"]["features"]
        return report.arch, [name for name in features if name.startswith("avx512_")]

    assert needed("g (float[9] x) => (float[9] y) { y = Relu(x) }") == ("x86-64-v4", [])
    assert needed(extreme_layers().model) == ("x86-64-v4+bf16+vnni", ["avx512_bf16", "avx512_vnni"])
    with pytest.raises(harness.InputError, match="extension of --arch x86-64-v3 'bf16'"):
        choose_cpu("x86-64-v3+bf16")


def joined_layers():
    net = QuantisedNetwork()
    given = np.float32(1 / 64), np.uint8(100)

    def layer(x, channels):
        weights = net.random.integers(-3, 4, (channels, x.shape[1], 3, 3), np.int8)
        floats = net.op("DequantizeLinear", weights, 1 / 32, np.int8(0))
        return net.op("Conv", net.rounded(x, given), floats, pads=[1] * 4)

    x = net.rounded(
        net.op("Relu", layer(net.input("x", np.ones((1, 16, 12, 12), np.float32)), 32)), given
    )
    pooled = net.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
    joined = net.op("Concat", x, pooled, net.op("Add", layer(x, 32), x), axis=1)
    return case_at(net.model({"y": layer(joined, 16)}), (1, 16, 12, 12), net.random)


def projected_residual(order):
    net, shape = QuantisedNetwork(), (1, 16, 13, 11)
    given = np.float32(1 / 64), np.uint8(100)

    def layer(x, stride=1):
        weights = net.random.integers(-9, 9, (32, x.shape[1], 1, 1), np.int8)
        floats = net.op("DequantizeLinear", weights, 1 / 32, np.int8(0))
        return net.rounded(net.op("Conv", x, floats, strides=[stride] * 2), given)

    x = net.rounded(net.input("x", np.ones(shape, np.float32)), given)
    sides = {name: layer(x, 2) if name == "short" else layer(layer(x, 2)) for name in order}
    return case_at(net.model({"y": net.op("Add", *sides.values())}), shape, net.random)


@pytest.mark.parametrize(
    ("make", "narrow_results"),
    [
        (joined_layers, 4),
        *((partial(projected_residual, x), 3) for x in permutations(("short", "long"))),
    ],
)
def test_tensors_stay_bytes_between_layers(tmp_path, make, narrow_results):
    case = make()
    assert check(case, "cpu", None, False, tmp_path) == 0
    harness.compile(save(case.model, tmp_path), "cpu", tmp_path / "out", dump=tmp_path / "dump")
    (lowered,) = (tmp_path / "dump").glob("*lowered*")
    main = lowered.read_text().partition("def main")[2]
    results = [line.partition("out_ty=")[2] for line in main.splitlines() if "call_tir" in line]
    assert ["uint8" in line for line in results] == [True] * narrow_results + [False]


@pytest.mark.parametrize("arch", ["sm_90", pytest.param("sm_75", marks=slow)])
def test_integer_tensor_cores(tmp_path, arch):
    case = joined_layers()
    report, _ = check_build(save(case.model, tmp_path), tmp_path, "cuda", case.feeds, 0, arch=arch)
    assert report.kernels.int8_flops_share > 0.95 and report.kernels.launches < 5
    assert ".s32.u8.s8.s32" in Path(report, "kernels.ptx").read_text()


def test_tensorrt_gets_zero_points_removed(tmp_path):
    case = joined_layers()
    report, _ = check_build(
        save(case.model, tmp_path), tmp_path, "trt", case.feeds, 0, arch="sm_89"
    )
    graph = region(report)
    makers = {node.output[0]: node.op_type for node in graph.node}
    layers = [node for node in graph.node if node.op_type == "Conv"]
    assert [makers[name] for node in layers for name in node.input[:2]] == ["DequantizeLinear"] * 6
    assert not report.findings


def test_a_table_of_bytes_stays_in_the_region(tmp_path):
    text = """g (int64[3] ids) => (float[3,2] y)
        <float s = {0.5}, uint8 z = {3}, uint8[2,2] table = {0, 255, 9, 7},
        float[2,2] w = {1, 2, 3, 4}> {
        rows = Gather(table, ids)  d = DequantizeLinear(rows, s, z)  y = MatMul(d, w) }"""
    assert region(
        check_build(save(text, tmp_path), tmp_path, "trt", [{"ids": np.int64([1, 0, -1])}], 0)[0]
    )


def test_a_zero_point_that_must_stay_is_a_finding(tmp_path):
    text = """g (float[4,2] x) => (float[4,2] y)
        <float s = {0.5}, uint8 z = {3}, uint8[2,2] w = {0, 255, 9, 7}> {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  f = DequantizeLinear(w, s, z)
        [layer] y = MatMul(d, f) }"""
    report, _ = check_build(save(text, tmp_path), tmp_path, "trt", arch="sm_89")
    assert ("asymmetric_quantisation", "layer") in [(x.kind, x.node) for x in report.findings]


@pytest.mark.parametrize("target", TARGETS)
def test_dynamic_quantisation_of_zeros_and_in_one_region(tmp_path, target):
    text = """g (float[4,2] x) => (float[4,2] y, float s) <int8[2,2] w = {1, -2, 3, 4}> {
        q, s, z = DynamicQuantizeLinear(x)  i = MatMulInteger(q, w, z)
        f = Cast<to=1>(i)  y = Mul(f, s) }"""
    feeds = [
        {"x": np.float32(np.arange(8).reshape(4, 2) * k + b)}
        for k, b in ((0, 0), (1, -3), (-1, -1))
    ]
    report, _ = check_build(save(text, tmp_path), tmp_path, target, feeds, 1e-6)
    assert target != "trt" or region(report)


@pytest.mark.parametrize(
    ("target", "arch", "kind", "exclude"),
    [
        ("cpu", None, "float8e4m3fn", ()),
        ("cpu", None, "float8e5m2", ()),
        ("trt", "sm_89", "float8e4m3fn", ()),
        ("trt", "sm_86", "float8e4m3fn", ()),
        pytest.param("trt", "sm_89", "float8e4m3fn", ["DequantizeLinear"], marks=slow),
        pytest.param("cuda", "sm_89", "float8e4m3fn", (), marks=slow),
    ],
)
def test_fp8_rounds_every_value_and_tie(tmp_path, target, arch, kind, exclude):
    values = (
        np.arange(256, dtype=np.uint8).view(ir.DataType[kind.upper()].numpy()).astype(np.float32)
    )
    values = np.unique(values[np.isfinite(values)])
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, ties, np.nextafter(ties, np.float32(0)), np.float32([1e6, -1e6])])
    text = f"""g (float[{len(x)},1] x) => (float[{len(x)},2] y)
        <float s = {{2}}, {kind} z = {{0}}, float[1,2] w = {{2.1, -4}}> {{
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        p = QuantizeLinear(w, s, z)  f = DequantizeLinear(p, s, z)  y = MatMul(d, f) }}"""
    feeds = [{"x": 2 * x[:, None]}]
    report, _ = check_build(
        save(text, tmp_path, opset=19), tmp_path, target, feeds, 0, arch=arch, exclude=exclude
    )
    if target == "trt" and not exclude:
        assert ("FLOAT8E4M3FN" in stored_types(region(report))) == (arch == "sm_89")


def packed_matmul(rows, k_size, columns, bits, block, has_zeros):
    random, blocks = np.random.default_rng(0), -(-k_size // block)
    arrays = {
        "w": random.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8),
        "s": random.uniform(0.5, 1, (columns, blocks)).astype(np.float32) / 2**bits,
    }
    if has_zeros:
        arrays["z"] = random.integers(0, 256, (columns, -(-blocks * bits // 8)), np.uint8)
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 17, "com.microsoft" : 1]>
        g (float[{rows},{k_size}] x) => (float[{rows},{columns}] y) {{
            p = com.microsoft.MatMulNBits<K={k_size}, N={columns}, bits={bits}, block_size={block}>
                (x, {", ".join(arrays)})
            y = Relu(p) }}"""
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x, name) for name, x in arrays.items()
    )
    return model


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=slow)])
@pytest.mark.parametrize(
    ("k_size", "columns", "bits", "block", "has_zeros"),
    [
        (512, 256, 4, 32, False),
        (300, 77, 8, 16, True),
        pytest.param(1030, 131, 4, 128, True, marks=slow),
    ],
)
def test_weights_stay_packed(tmp_path, target, k_size, columns, bits, block, has_zeros):
    path = save(packed_matmul("n", k_size, columns, bits, block, has_zeros), tmp_path)
    random = np.random.default_rng(1)
    feeds = [{"x": random.standard_normal((n, k_size), np.float32)} for n in (1, 2, 3, 8, 9, 70)]
    report, _ = check_build(path, tmp_path, target, feeds, dims={"n": (1, 70)})
    assert Path(report, "weights.bin").stat().st_size < k_size * columns * bits / 8 * 1.7


@pytest.mark.parametrize("has_zeros", [False, True])
def test_int4_reaches_tensorrt_where_it_can(tmp_path, has_zeros):
    path = save(packed_matmul(3, 256, 64, 4, 64, has_zeros), tmp_path)
    report, _ = check_build(path, tmp_path, "trt", arch="sm_89")
    assert ("INT4" in stored_types(region(report))) != has_zeros
    assert [x.kind for x in report.findings] == ["unpacked_weights"] * has_zeros


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=slow)])
def test_blocked_dequantisation_stays_packed_for_a_table_and_its_transpose(tmp_path, target):
    text = """g (int64[2,3] ids) => (float[2,3,500] y) {
        table = DequantizeLinear<axis=1, block_size=32>(codes, scales)
        rows = Gather(table, ids)  tied = Transpose(table)  y = MatMul(rows, tied) }"""
    model, random = onnx.load(save(text, tmp_path, opset=21)), np.random.default_rng(0)
    codes = random.integers(-8, 8, (500, 96)).astype(ir.DataType.INT4.numpy())
    arrays = {"codes": codes, "scales": random.random((500, 3), np.float32) / 8}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x, name) for name, x in arrays.items()
    )
    feeds = [{"ids": np.int64([[0, 499, -1], [7, 250, -500]])}]
    report, _ = check_build(save(model, tmp_path), tmp_path, target, feeds)
    assert Path(report, "weights.bin").stat().st_size < 1.5 * codes.size


def float_network():
    net = Network()
    x = net.conv(net.input("x", net.random.random((1, 3, 20, 20), np.float32)), 24, 3)
    x = net.op("Concat", x, net.op("Add", net.conv(net.op("Relu", x), 24, 3), x), axis=1)
    rows = net.op(
        "Reshape",
        net.conv(net.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), 17),
        [17, 100],
    )
    return net.model({"y": net.layer("MatMul", rows, (100, 10))})


@pytest.mark.parametrize(
    ("target", "arch"),
    [
        ("cpu", "x86-64-v2"),
        ("trt", "sm_89"),
        *(
            pytest.param(*x, marks=slow)
            for x in (("cuda", "sm_89"), ("cuda", "sm_75"), ("trt", "sm_75"))
        ),
    ],
)
def test_precision_bf16(tmp_path, target, arch):
    path = save(float_network(), tmp_path)
    report = harness.compile(path, target, tmp_path / "out", precision="bf16", arch=arch)
    assert [x.kind for x in report.findings] == ["no_bf16"] * (arch != "sm_89")
    assert verified(report) and not verified(report, lambda y: y * 1.15)
    with load(report) as session:
        feeds = random_feeds(session.get_inputs())
        assert 1e-4 < np.abs(session.run(None, feeds)[0] - expected(path, feeds)[0]).max() < 0.1
    if (target, arch) == ("trt", "sm_89"):
        assert (
            Counter(x.data_type for x in region(report).initializer)[onnx.TensorProto.BFLOAT16] == 4
        )
    elif (target, arch) == ("cuda", "sm_89"):
        assert report.kernels.tensor_core_flops_share > 0.95


@pytest.mark.parametrize("arch", ["x86-64-v4+bf16", pytest.param("x86-64-v3", marks=slow)])
def test_bfloat16_results_are_rounded_to_nearest_even(tmp_path, arch):
    """The 1x1's sums are exact, and many are ties. The 3x3 is faster by Winograd's method."""
    skip_unless_it_runs_here(arch)
    net = QuantisedNetwork()
    x = net.random.integers(-64, 64, (1, 72, 45, 50)).astype(np.float32)
    point, window = (np.float32(net.random.integers(-8, 8, (72, 72, n, n)) / 8) for n in (1, 3))
    middle = net.in_bfloat16(net.op("Conv", net.in_bfloat16(net.input("x", x)), point))
    path = save(net.model({"y": net.op("Conv", middle, window, pads=[1] * 4)}), tmp_path)
    report = harness.compile(path, "cpu", tmp_path / "out", arch=arch)
    assert {"matmul_bfloat16", "winograd"} <= set(kernels(report))
    with load(report) as session:
        (got,), (wanted,) = session.run(None, {"x": x}), expected(path, {"x": x})
    assert np.abs(got - wanted).max() < 1e-5 * np.abs(wanted).max()  # Winograd's own bound.


@pytest.mark.parametrize("target", TARGETS)
def test_a_model_that_computes_in_bfloat16_rounds_after_each_node(tmp_path, target):
    text = """g (float[3,4] x) => (float[3,4] y, float[3,4] alone)
        <float[4,4] v = {1, 2.01, 3, -4, 5, 6, 7.3, 8, 9, 1, 2, 3, 4, 5, 6, 7}> {
        h = Cast<to=16>(x)  w = Cast<to=16>(v)  p = MatMul(h, w)  s = Mul(p, h)  r = Relu(s)
        y = Cast<to=1>(r)  alone = Cast<to=1>(h) }"""
    report = harness.compile(path := save(text, tmp_path), target, tmp_path / "out")
    x = np.float32([[1 + 2**-8, 1 + 3 * 2**-8, -0.3, 9], [0, 1e30, 2, 3], [1, 2, 3, 4]])
    x.view(np.uint32)[2, 0] = 0x7FFFFFFF  # A NaN that careless rounding carries over to zero.

    def rounded(array):
        return array.astype(BFLOAT16).astype(np.float32)

    weights = rounded(onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0]))
    with load(report) as session, np.errstate(all="ignore"):
        y, alone = session.run(None, {"x": x})
        np.testing.assert_array_equal(alone, rounded(x))
        np.testing.assert_array_equal(
            y[:2], np.maximum(rounded(rounded(rounded(x) @ weights) * rounded(x)), 0)[:2]
        )
    assert verified(report)


@pytest.mark.parametrize(
    "target", ["cpu", pytest.param("trt", marks=slow), pytest.param("cuda", marks=slow)]
)
def test_inputs_and_outputs_of_bfloat16(tmp_path, target):
    text = "g (bfloat16[3,4] x) => (bfloat16[3,4] y) { s = Mul(x, x)  y = Sub(s, x) }"
    report = harness.compile(save(text, tmp_path), target, tmp_path / "out")
    x = np.random.default_rng(0).standard_normal((4, 3)).astype(BFLOAT16).T
    with load(report) as session:
        (y,) = session.run(None, {"x": x})
    assert y.dtype == BFLOAT16 and np.array_equal(y, x * x - x)
    assert cli_verify(report.artifact)["passed"]
