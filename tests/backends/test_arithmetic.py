"""NaN, infinities, rounding and overflow come out as in ONNX Runtime, in every kind of kernel."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import harness
from models.network import Network
from tests.support import expected, load, save

TARGETS = ["cpu", "cuda"]
SPECIAL = [np.nan, np.inf, -np.inf, 0, 1, -1, 0.3, -2.6, 7.5, 15, 100, -100, 1e-10, 1e30, -1e30]
UNARY = (
    "Relu Sign LeakyRelu Elu Selu Celu HardSigmoid HardSwish Softplus Softsign ThresholdedRelu "
    "Shrink Sigmoid Tanh Erf Exp Log Sqrt Round Floor Neg Abs Reciprocal IsNaN IsInf "
    "Sinh Cosh Asinh Acosh Atanh Asin Acos Atan Tan"
).split()


def run(model, feeds, target, folder, **options):
    path = save(model, folder)
    report = harness.compile(path, target, folder / "built", **options)
    names = [output.name for output in model.graph.output]
    with load(report) as session:
        return zip(names, session.run(None, feeds), expected(path, feeds), strict=True)


def assert_same(results, tolerance=1e-5):
    wrong = {}
    for name, got, wanted in results:
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        same = got == wanted
        if got.dtype.kind == "f":
            same = np.isclose(got, wanted, tolerance, tolerance / 10, equal_nan=True)
        if not same.all():
            wrong[name] = got[~same][:3].tolist(), wanted[~same][:3].tolist()
    assert not wrong


def identities(op):
    """Each holds for real numbers, and fails for floats."""
    return {
        "x * 0": lambda x, y: op("Mul", x, 0.0),
        "0 * x": lambda x, y: op("Mul", 0.0, x),
        "x / 0": lambda x, y: op("Div", x, 0.0),
        "x / -0": lambda x, y: op("Div", x, -0.0),
        "0 / x": lambda x, y: op("Div", 0.0, x),
        "x - x": lambda x, y: op("Sub", x, x),
        "x / x": lambda x, y: op("Div", x, x),
        "(x + c) - c": lambda x, y: op("Sub", op("Add", x, 12582912.0), 12582912.0),
        "(x + y) - y": lambda x, y: op("Sub", op("Add", x, y), y),
        "x - (x + y)": lambda x, y: op("Sub", x, op("Add", x, y)),
        "where - x": lambda x, y: op("Sub", op("Where", op("Less", x, 1.0), y, x), x),
        "t - t": lambda x, y: op("Mul", op("Sub", t := op("Mul", x, y), t), 1e9),
        "leaky by 0": lambda x, y: op("LeakyRelu", x, alpha=0.0),
        "prelu * y": lambda x, y: op("Mul", op("PRelu", x, 0.25), y),
        "clip": lambda x, y: op("Clip", x, 0.0, 6.0),
        "tiny softplus": lambda x, y: op("Mul", op("Softplus", op("Sub", x, 18.0)), 1e8),
        "relu": lambda x, y: op("Relu", x),
        "max": lambda x, y: op("Max", x, y),
        "min": lambda x, y: op("Min", x, y),
        "max(c, x)": lambda x, y: op("Max", 0.5, x),
        "min(x, NaN)": lambda x, y: op("Min", x, np.nan),
        "max(x, -inf)": lambda x, y: op("Max", x, -np.inf),
    }


def pairs(net):
    """Every special value meets every other."""
    columns = np.float32(list(itertools.product(SPECIAL, repeat=2))).T.reshape(2, 1, -1, 1, 1)
    feeds = dict(zip("xy", map(np.ascontiguousarray, columns), strict=True))
    return feeds, *(net.input(*feed) for feed in feeds.items())


@pytest.mark.parametrize("target", TARGETS)
def test_special_values_in_generic_kernels(target, tmp_path):
    net = Network()
    (feeds, x, y), op = pairs(net), net.op
    outputs = {name: build(x, y) for name, build in identities(op).items()}
    outputs |= {name: op(name, x) for name in UNARY}
    for name in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"):
        outputs[f"not {name}"] = op("Not", op(name, x, y))
        outputs[f"x {name} x"] = op(name, x, x)
    outputs["either"] = op("Or", op("Less", x, y), op("GreaterOrEqual", x, y))
    outputs["as bool"] = op("Cast", x, to=TensorProto.BOOL)
    assert_same(run(net.model(outputs), feeds, target, tmp_path))


@pytest.mark.parametrize("target", TARGETS)
def test_special_values_in_fused_epilogues(target, tmp_path):
    """A depthwise convolution by 1 passes each value on, and takes what follows as its epilogue."""
    net = Network()
    feeds, x, y = pairs(net)
    ones = np.ones((x.shape[1], 1, 1, 1), np.float32)
    unary = "Elu HardSigmoid HardSwish Softplus Sigmoid Tanh Erf Exp Sqrt Abs".split()
    builds = identities(net.op) | {op: lambda x, y, op=op: net.op(op, x) for op in unary}
    outputs = {
        name: build(net.op("Conv", x, ones, group=len(ones)), y) for name, build in builds.items()
    }
    assert_same(run(net.model(outputs), feeds, target, tmp_path, dump=tmp_path / "dump"))
    (lowered,) = tmp_path.glob("dump/*lowered.py")
    assert "depthwise" in lowered.read_text() and "tir_" not in lowered.read_text()


def test_sigmoid_and_softmax_keep_their_digits_far_from_zero(tmp_path):
    """Each is as near as rounding its input allows, which an absolute tolerance would not show."""
    x = np.linspace(-85, 85, 2**15, dtype=np.float32).reshape(1, 64, -1, 1)
    net, wide = Network(), x.astype(float)
    given = net.input("x", x)
    passed_on = net.op("Conv", given, np.ones((64, 1, 1, 1), np.float32), group=64)
    rows = net.op("Mul", net.op("Reshape", given, np.int64([1, -1])), 0.25)
    model = net.model({"sigmoid": net.op("Sigmoid", passed_on), "softmax": net.op("Softmax", rows)})
    with load(harness.compile(save(model, tmp_path), "cpu", tmp_path / "out")) as session:
        sigmoid, softmax = session.run(None, {"x": x})
    assert (np.abs(sigmoid * (1 + np.exp(-wide)) - 1) < 2**-23 * (3 + np.abs(wide))).all()
    shares = np.exp(wide.reshape(1, -1) / 4)
    np.testing.assert_allclose(softmax, shares / shares.sum(), 2**-23 * (3 + 2 * 85 / 4))


@pytest.mark.parametrize("target", TARGETS)
def test_special_values_in_float16(target, tmp_path):
    net = Network()
    values = np.float16([value for value in SPECIAL if not 1e4 < abs(value) < np.inf])
    feeds = {"x": np.repeat(values, len(values)), "y": np.tile(values, len(values))}
    x, y = (net.input(*feed) for feed in feeds.items())
    outputs = {name: net.op(name, x) for name in ("Relu", "Neg", "Abs", "LeakyRelu", "Softplus")}
    for name in ("Max", "Min", "Mul", "Div"):
        outputs[name] = net.op(name, x, y)
        for constant in (0, np.inf, np.nan):
            outputs[f"{name} {constant}"] = net.op(name, x, np.float16(constant))
    assert_same(run(net.model(outputs), feeds, target, tmp_path), 1e-3)


@pytest.mark.parametrize("target", TARGETS)
def test_integers_wrap(target, tmp_path):
    """A comparison behind each result shows whether the compiler assumed that nothing overflows."""
    net, feeds, outputs = Network(), {}, {}
    for dtype in (np.int8, np.uint8, np.int32, np.uint32, np.int64):
        limits, name = np.iinfo(dtype), dtype.__name__
        feeds[name] = np.array(
            [limits.min, limits.min + 1, 0, 3, limits.max - 1, limits.max], dtype
        )
        x = net.input(name, feeds[name])
        for op in ("Add", "Sub"):
            outputs[f"{name} {op}"] = net.op("Greater", net.op(op, x, dtype(2)), x)
        outputs[f"{name} Mul"] = net.op("Div", net.op("Mul", x, dtype(4)), dtype(4))
        outputs[f"{name} Abs"] = net.op("Less", net.op("Abs", x), dtype(1))
        outputs[f"{name} Mod"] = net.op("Mod", net.op("Cast", x, to=TensorProto.INT8), np.int8(5))
    assert_same(run(net.model(outputs), feeds, target, tmp_path))


@pytest.mark.parametrize("target", TARGETS)
def test_max_and_min_at_every_length(target, tmp_path):
    """CUDA reduces with a thread, a warp or a block. ONNX Runtime keeps a NaN only in some places,
    so numpy is the reference."""
    net, feeds, outputs, wanted = Network(), {}, {}, []
    cases = [(np.float32, n) for n in (63, 64, 80, 1024, 1031)]
    cases += [(np.float16, 80), (np.float64, 1031), (np.int64, 80), (np.uint8, 1031), (np.int8, 65)]
    for dtype, length in cases:
        rows = (net.random.standard_normal((6, length)) * 20).astype(np.int64).astype(dtype)
        if rows.dtype.kind == "f":
            rows[0], rows[1] = -np.inf, np.inf
            rows[2, 0] = rows[3, length // 2] = rows[4, -1] = np.nan
        feeds[name := f"{dtype.__name__} {length}"] = rows
        x = net.input(name, rows)
        for op, reduce in (("ReduceMax", np.max), ("ReduceMin", np.min)):
            outputs[f"{op} {name}"] = net.op(op, x, axes=[1], keepdims=0)
            wanted.append(reduce(rows, axis=1))
    results = run(net.model(outputs), feeds, target, tmp_path)
    assert_same((name, got, w) for (name, got, _), w in zip(results, wanted, strict=True))


@pytest.mark.parametrize("target", TARGETS)
def test_operators_that_hide_a_long_max(target, tmp_path):
    net = Network()
    feeds = {"x": net.random.standard_normal((1, 3, 33, 35), np.float32)}
    x = net.input("x", feeds["x"])
    _, scale, zero_point = net.ops("DynamicQuantizeLinear", [x], 3)
    outputs = {"scale": scale, "zero point": zero_point, "pool": net.op("GlobalMaxPool", x)}
    outputs["log sum exp"] = net.op("ReduceLogSumExp", x, axes=[2, 3])
    outputs["log softmax"] = net.op("LogSoftmax", net.op("Reshape", x, [-1, 3]), axis=0)
    assert_same(run(net.model(outputs), feeds, target, tmp_path))


@pytest.mark.parametrize(("target", "arch"), [("cpu", None), ("cuda", "sm_75"), ("cuda", None)])
def test_a_broken_layer_shows_behind_a_max_pool(target, arch, tmp_path):
    net = Network()
    x = net.input("x", np.ones((1, 8, 4, 4), np.float32))
    window = {"kernel_shape": [3, 3], "pads": [1] * 4}
    chain = net.op("MaxPool", net.op("MaxPool", x, **window), **window)
    single = net.op("Relu", net.op("MaxPool", x, kernel_shape=[2, 2]))
    feeds = {"x": np.full(x.shape, np.nan, np.float32)}
    results = run(net.model({"chain": chain, "single": single}), feeds, target, tmp_path, arch=arch)
    assert all(np.isnan(got).all() for _, got, _ in results)


def test_reflecting_on_a_single_pixel_divides_by_no_zero(tmp_path):
    net = Network()
    shapes = {"x": (1, 2, 1, 5), "grid": (1, 3, 4, 2)}
    feeds = {name: net.random.random(shape, np.float32) * 4 - 2 for name, shape in shapes.items()}
    x, grid = (net.input(*feed) for feed in feeds.items())
    y = net.op("GridSample", x, grid, align_corners=1, padding_mode="reflection")
    assert_same(run(net.model({"y": y}), feeds, "cpu", tmp_path))


def test_a_condition_does_not_remove_the_bounds_of_an_index(tmp_path):
    """Both arms of a Where are computed, so the Clip must hold where the condition does not."""
    net = Network()
    feeds = {"x": np.arange(8, dtype=np.float32), "i": np.int64([3, -(2**40), 2**40, 5])}
    x, i = (net.input(*feed) for feed in feeds.items())
    inside = net.op("And", net.op("Greater", i, 0), net.op("Less", i, 7))
    y = net.op("Where", inside, net.op("Gather", x, net.op("Clip", i, 0, 7)), -1.0)
    assert_same(run(net.model({"y": y}), feeds, "cpu", tmp_path))


@pytest.mark.parametrize("target", TARGETS)
def test_chains_that_reuse_their_values_compile(target, tmp_path):
    """Written out as a tree, each of these has billions of terms."""
    net = Network()
    feeds = {"x": net.random.random((1, 4, 3, 40), np.float32) + 1}
    x, op = net.input("x", feeds["x"]), net.op
    wide = op("Cast", x, to=TensorProto.DOUBLE)
    chains = {
        "newton": (x, lambda r: op("Mul", op("Add", r, op("Div", x, r)), 0.5)),
        "epilogue": (net.conv(x, 4), lambda r: op("Max", r, op("Tanh", r))),
        "stencil": (
            x,
            lambda r: op("Max", op("Slice", r, [1], [99], [3]), op("Slice", r, [0], [-1], [3])),
        ),
        "float64": (wide, lambda r: op("Tanh", r)),
    }
    outputs = {}
    for name, (value, link) in chains.items():
        for _ in range(32):
            value = link(value)
        outputs[name] = value
    assert_same(run(net.model(outputs), feeds, target, tmp_path))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_indices_that_compilers_simplify_wrongly(target, tmp_path):
    """LLVM drops a remainder by a power of two, and TVM mistakes a falling index's quotient."""
    net, outputs = Network(), {}
    shapes = {"a": (1, 3, 16), "b": (5, 8), "c": (2, 3, 32), "d": (3, 15, 9, 2)}
    feeds = {name: net.random.random(shape, np.float32) for name, shape in shapes.items()}
    *tiled, d = (net.input(*feed) for feed in feeds.items())
    for x, repeats in zip(tiled, ([3, 3, 2], [3, 4], [1, 3, 2]), strict=True):
        outputs[f"tiled{len(outputs)}"] = net.op("Tile", x, np.int64(repeats))
    rows = net.op("Flatten", net.op("Cast", net.op("Mul", d, 1000.0), to=onnx.TensorProto.INT32))
    twice = net.op("Concat", rows, rows, axis=1)
    outputs["flipped"] = net.op("Slice", twice, [-1], [-1000], [1], [-1])
    assert_same(run(net.model(outputs), feeds, target, tmp_path))
