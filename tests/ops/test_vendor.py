"""ONNX Runtime's norms, fusions and quantised operators, and ONNX's retired ones."""

import ml_dtypes
import numpy as np
import pytest

import harness
from harness import InputError
from tests.ops.nodes import RANDOM, Case, Fixed, integers, normal, weights
from tests.support import assert_close, cli_json, expected, save

X, IMAGE, IDS = (
    normal(2, 5, 24),
    normal(2, 6, 7, 9),
    RANDOM.integers(2, size=(2, 5), dtype=np.int32),
)
U8, I8 = np.uint8, np.int8
KEPT = np.int32([[1, 1, 1, 0, 0], [1] * 5])


def step(scale, zero=None):
    return Fixed(np.float32(scale)), None if zero is None else Fixed(zero)


def bytes_in(dtype, *shape, scale=0.02):
    return integers(dtype, *shape), *step(scale, dtype(100 if dtype is U8 else -9))


def positive(*shape):
    return Fixed(RANDOM.uniform(0.005, 0.02, shape).astype(np.float32))


def n_bits(bits, k, *rest, **attributes):
    blocks = -(-k // 16)
    packed = Fixed(integers(U8, 7, blocks, 2 * bits)), positive(7 * blocks)
    return Case(
        "ms.MatMulNBits",
        normal(3, k),
        *packed,
        *rest,
        K=k,
        N=7,
        bits=bits,
        block_size=16,
        **attributes,
    )


def conv(activation, *parameters):
    attributes = {"activation": activation} | (
        {"activation_params": parameters} if parameters else {}
    )
    inputs = IMAGE, weights(4, 6, 3, 3), weights(4), normal(2, 4, 7, 9)
    return Case("ms.FusedConv", *inputs, pads=[1] * 4, **attributes)


def gemm(activation, **attributes):
    inputs = X[0], weights(7, 24), weights(7)
    return Case("ms.FusedGemm", *inputs, transB=1, alpha=0.5, activation=activation, **attributes)


TABLES = weights(2, 24), weights(9, 24), weights(2, 24), weights(24), weights(24)
INT4 = RANDOM.integers(-8, 8, (6, 32)).astype(ml_dtypes.int4)
CASES = [
    Case("LayerNormalization", X, weights(24), weights(24), opset=11),
    Case("SimplifiedLayerNormalization", X, weights(24), epsilon=0.1),
    Case("SimplifiedLayerNormalization", X.astype("f2"), Fixed(normal(5, 24).astype("f2")), axis=1),
    Case("ms.SkipLayerNormalization", X, normal(5, 24), *TABLES[3:], weights(24), outputs="y  s"),
    Case("ms.SkipLayerNormalization", X, X[::-1], weights(24), epsilon=0.1),
    Case("ms.SkipSimplifiedLayerNormalization", X, X[::-1], *TABLES[3:], outputs="y  s"),
    Case("ms.EmbedLayerNormalization", IDS, 1 - IDS, *TABLES, KEPT, outputs="yms"),
    Case(
        "ms.EmbedLayerNormalization",
        IDS,
        None,
        *TABLES[:2],
        None,
        *TABLES[3:],
        None,
        IDS[:1] * 7,
        outputs="ym",
    ),
    Case(
        "ms.QEmbedLayerNormalization",
        *(IDS, 1 - IDS, *(Fixed(integers(U8, *table.array.shape)) for table in TABLES), KEPT),
        *(Fixed(np.float32(n / 200)) for n in range(1, 6)),
        *(Fixed(U8(n)) for n in range(120, 125)),
        outputs="ym",
    ),
    Case("ms.Gelu", X),
    Case("ms.BiasGelu", X, weights(24)),
    Case("ms.FastGelu", X, weights(24)),
    Case("ms.QuickGelu", X, alpha=1.3),
    conv("Relu"),
    conv("LeakyRelu", 0.2),
    conv("Clip", -0.5, 1.0),
    conv("HardSigmoid", 0.3, 0.4),
    gemm("Tanh"),
    gemm("Selu", activation_alpha=1.2, activation_gamma=0.7),
    gemm("ScaledTanh", activation_alpha=1.2, activation_beta=0.7),
    Case("ms.FusedMatMul", X, normal(2, 7, 24), transB=1, alpha=0.25),
    Case(
        "ms.FusedMatMul",
        normal(4, 2, 3, 5),
        normal(6, 2, 3, 4),
        transBatchA=1,
        transA=1,
        transBatchB=1,
        transB=1,
    ),
    Case("ms.NhwcMaxPool", integers(I8, 1, 7, 9, 4), kernel_shape=[3, 2], strides=[2, 1]),
    Case("ms.QuantizeLinear", X, *step(0.02, U8(128))),
    Case("ms.QuantizeLinear", X, positive(5), Fixed(np.arange(5, dtype=np.int16)), axis=1),
    Case(
        "ms.DequantizeLinear",
        integers(np.uint16, 2, 5, 3),
        positive(3),
        Fixed(np.uint16([1, 9, 400])),
        axis=-1,
    ),
    Case("ms.DequantizeLinear", integers(I8, 2, 5, 3), positive(5), Fixed(integers(I8, 5)), axis=1),
    Case(
        "ms.QLinearAdd", *bytes_in(U8, 9, 24), *bytes_in(U8, 24, scale=0.013), *step(0.047, U8(90))
    ),
    Case("ms.QLinearMul", *bytes_in(I8, 9, 24), *bytes_in(I8, 9, 1), *step(0.05, I8(3))),
    Case("ms.QLinearSigmoid", *bytes_in(U8, 9, 24), *step(1 / 256, U8(0))),
    Case("ms.QLinearLeakyRelu", *bytes_in(I8, 9, 24), *step(0.017, I8(-50)), alpha=0.21),
    Case("ms.QLinearSoftmax", *bytes_in(U8, 9, 4, 3), *step(1 / 256, U8(0)), axis=1, opset=13),
    Case(
        "ms.QLinearAveragePool",
        *bytes_in(U8, 1, 7, 9, 4),
        *step(0.011, U8(77)),
        kernel_shape=[3, 3],
        pads=[1] * 4,
        channels_last=1,
    ),
    Case("ms.QLinearGlobalAveragePool", *bytes_in(I8, 2, 40, 3, 3), *step(0.011, I8(7))),
    Case(
        "ms.QLinearConcat",
        *step(0.023, U8(90)),
        *bytes_in(U8, 4, 9),
        *bytes_in(U8, 4, 7, scale=0.011),
        axis=1,
    ),
    Case(
        "ms.QLinearWhere",
        X > 0,
        *bytes_in(U8, 5, 24),
        *bytes_in(U8, 24, scale=0.011),
        *step(0.023, U8(90)),
    ),
    Case(
        "ms.QLinearConv",
        *bytes_in(U8, 1, 7, 9, 4),
        Fixed(integers(U8, 6, 4, 3, 3)),
        *step(0.003, U8(128)),
        *step(0.05, U8(128)),
        channels_last=1,
    ),
    Case(
        "ms.QGemm",
        *bytes_in(U8, 9, 24),
        Fixed(integers(U8, 7, 24)),
        positive(7),
        Fixed(integers(U8, 7)),
        Fixed(np.arange(7, dtype=np.int32) * 999),
        *step(0.2, U8(128)),
        transB=1,
        alpha=0.5,
    ),
    Case(
        "ms.QGemm", *bytes_in(U8, 24, 9), Fixed(integers(U8, 24, 7)), *step(0.01, U8(128)), transA=1
    ),
    Case(
        "ms.MatMulIntegerToFloat",
        integers(U8, 2, 5, 24),
        Fixed(integers(U8, 24, 7)),
        np.float32(0.02),
        positive(7),
        U8(99),
        Fixed(integers(U8, 7)),
        weights(7),
    ),
    Case(
        "ms.DynamicQuantizeMatMul", X, Fixed(integers(U8, 24, 7)), *step(0.01, U8(128)), weights(7)
    ),
    Case("ms.MatMulInteger16", integers(np.int16, 3, 4) // 4, integers(np.int16, 4, 5) // 4),
    n_bits(4, 40),
    n_bits(4, 48, Fixed(integers(U8, 7 * 2)), None, weights(7)),
    n_bits(4, 48, weights(7, 3, scale=4), Fixed(np.arange(48, dtype=np.int32) % 3)),
    n_bits(8, 32, Fixed(integers(U8, 7, 2))),
    n_bits(2, 64),
    *(
        Case(
            "ms.MatMulBnb4",
            X,
            Fixed(integers(U8, 96)),
            weights(12),
            K=24,
            N=8,
            block_size=16,
            quant_type=kind,
        )
        for kind in (0, 1)
    ),
    Case(
        "ms.GatherBlockQuantized",
        Fixed(INT4),
        IDS * 5,
        positive(6, 2),
        Fixed(INT4[:, :2]),
        block_size=16,
        opset=21,
    ),
    Case(
        "ms.GatherBlockQuantized",
        Fixed(integers(U8, 6, 24)),
        IDS * 5,
        positive(6, 3),
        block_size=16,
    ),
    Case("Affine", X, alpha=0.5, beta=2.0, opset=7),
    Case("Scale", X, scale=3.0, opset=9),
    Case("ImageScaler", IMAGE, scale=0.5, bias=[1.0, 2, 3, 4, 5, 6], opset=8),
    Case("Crop", IMAGE, border=[1, 2, 3, 1], opset=7),
    Case("Crop", IMAGE, border=[1, 2, 0, 0], scale=[3, 4], opset=9),
    Case("ScaledTanh", X, alpha=2.0, beta=0.5, opset=9),
    Case("ParametricSoftplus", X, alpha=2.0, beta=0.5, opset=9),
    Case("ThresholdedRelu", X, alpha=0.5, opset=8),
    Case("DynamicSlice", X, Fixed([1, -20]), Fixed([4, 99]), Fixed([1, 2]), opset=9),
    Case("MeanVarianceNormalization", IMAGE, opset=8),
    Case("MeanVarianceNormalization", IMAGE, across_channels=1, normalize_variance=0, opset=7),
]
for case in CASES:
    if case.op == "ms.QLinearSoftmax":  # Its attribute has this name too.
        case.attributes["opset"] = case.opset


@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_onnxruntime(case, tmp_path):
    case.check(tmp_path, opset=(11, 17, 21)[CASES.index(case) % 3])


def test_a_dynamically_quantised_lstm_is_within_its_rounding(tmp_path):
    matrices = (Fixed(integers(I8, 2, rows, 32) // 2) for rows in (24, 8))
    parameters = positive(2), Fixed(I8([0, 0])), positive(2, 32), Fixed(np.zeros((2, 32), I8))
    inputs = X, *matrices, weights(2, 64), None, None, None, None, *parameters
    case = Case(
        "ms.DynamicQuantizeLSTM", *inputs, outputs="yhc", hidden_size=8, direction="bidirectional"
    )
    results, path, feeds = case.run(tmp_path)
    assert_close(results, expected(path, feeds), 0.01)


def gelu(x):
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def test_those_that_onnxruntime_runs_only_on_a_gpu(tmp_path):
    def reference(case):
        model, feeds = case.model()
        return expected(save(model, tmp_path), feeds)[0]

    def check(case, *wanted):
        case.check(tmp_path, wanted=[x.astype(np.float32) for x in wanted])

    last, bias, matrix = IMAGE.transpose(0, 2, 3, 1), normal(6), normal(6, 4)
    check(Case("ms.BiasAdd", last, Fixed(bias), last[::-1]), last + bias + last[::-1])
    check(
        Case("ms.GemmFastGelu", last, Fixed(matrix), Fixed(bias[:4])),
        gelu(last @ matrix + bias[:4]),
    )
    gate = reference(Case("ms.Gelu", (last + bias)[..., 3:]))
    check(Case("ms.BiasSplitGelu", last, Fixed(bias)), (last + bias)[..., :3] * gate)
    powers = np.exp(X + X[:1])
    softmax = Case("ms.BiasSoftmax", X, X[:1], axis=1, is_inner_broadcast=0)
    check(softmax, powers / powers.sum((1, 2), keepdims=True))
    filters = normal(4, 6, 3, 3)
    convolved = reference(Case("Conv", IMAGE, Fixed(filters))).transpose(0, 2, 3, 1)
    check(Case("ms.NhwcConv", last, Fixed(filters.transpose(0, 2, 3, 1))), convolved)
    check(Case("ms.NhwcFusedConv", last, Fixed(filters), activation="Relu"), convolved.clip(0))
    affine = weights(6), weights(6)
    normed = reference(Case("GroupNormalization", IMAGE, *affine, num_groups=3, opset=21))
    check(Case("ms.GroupNorm", IMAGE, *affine, groups=3, activation=0, channels_last=0), normed)
    skipping = last - bias, *affine, np.tile(bias, (2, 1))
    swished = (normed / (1 + np.exp(-normed))).transpose(0, 2, 3, 1)
    check(Case("ms.SkipGroupNorm", *skipping, groups=3, activation=1, outputs="ys"), swished, last)
    check(Case("ConstantFill", X, value=2.5, extra_shape=[2], opset=8), np.full((*X.shape, 2), 2.5))


def test_verify_takes_no_licence_to_round_matmul_n_bits(tmp_path):
    path = save(n_bits(4, 64, accuracy_level=4).model()[0], tmp_path)
    (output,) = cli_json("verify", harness.compile(path, "cpu", tmp_path / "out").artifact)[
        "outputs"
    ]
    assert output["passed"] and output["max_error"] < 1e-5


@pytest.mark.parametrize(
    "op", ["my.Shape", "my.Identity", "my.Relu", "my.QuantizeLinear", "my.Split"]
)
@pytest.mark.parametrize("x", [X, Fixed(X)], ids=["input", "constant"])
def test_another_domains_operator_is_not_the_standard_one(op, x, tmp_path):
    with pytest.raises(InputError, match=r"'node'.*domain 'my'.*--define"):
        harness.compile(save(Case(op, x).model()[0], tmp_path), "cpu", tmp_path / "out")


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("ai.onnx.ml.Binarizer", r"Binarizer.*ai.onnx.ml do not compile"),
        ("com.microsoft.nchwc.ReorderInput", r"ReorderInput.*ORT_ENABLE_EXTENDED"),
    ],
)
def test_a_domain_is_refused_by_name(op, message, tmp_path):
    with pytest.raises(InputError, match=message):
        harness.compile(save(Case(op, X).model()[0], tmp_path), "cpu", tmp_path / "out")
