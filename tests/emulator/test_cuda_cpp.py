"""CUDA C++ of the kinds that TVM generates, through NVRTC, against numpy."""

import math
from pathlib import Path

import numpy as np
import pytest

from harness.backends.cuda.nvrtc import compile_source
from harness.support.machine import find_gpu
from tests.emulator.launching import Launch, run

COUNT, THREADS = 512, 64
INTEGERS = {
    "signed char": "i1",
    "unsigned char": "u1",
    "short": "i2",
    "int": "i4",
    "unsigned": "u4",
    "long long": "i8",
    "unsigned long long": "u8",
}
FLOATS = {"half": "f2", "float": "f4", "double": "f8"}
ARITHMETIC = {
    "a + b": np.add,
    "a * b": np.multiply,
    "a < b ? a : b": lambda a, b: np.where(a < b, a, b),
}
ON_INTEGERS = ARITHMETIC | {
    "a / b": lambda a, b: (a - np.fmod(a, b)) // b,
    "a % b": np.fmod,
    "a % 7": lambda a, b: np.fmod(a, 7),
    "a >> (b & 7)": lambda a, b: a >> (b & 7),
    "a & ~b": lambda a, b: a & ~b,
    "max(a, b)": np.maximum,
}
NAMED_AS_IN_NUMPY = "exp log log1p sin cos tan sinh cosh tanh sqrt floor ceil rint fabs".split()
ON_FLOATS = (
    ARITHMETIC
    | {f"{name}(a)": lambda a, b, name=name: getattr(np, name)(a) for name in NAMED_AS_IN_NUMPY}
    | {
        "a / b": np.divide,
        "erf(a)": lambda a, b: np.vectorize(math.erf)(a),
        "asin(a)": lambda a, b: np.arcsin(a),
        "acosh(a)": lambda a, b: np.arccosh(a),
        "atan2(a, b)": np.arctan2,
        "pow(a, b)": np.power,
        "fmod(a, b)": np.fmod,
    }
)
ON_HALVES = ARITHMETIC | {
    "a / b": np.divide,
    "hexp(a)": lambda a, b: np.exp(a),
    "hlog(a)": lambda a, b: np.log(a),
    "hsqrt(a)": lambda a, b: np.sqrt(a),
    "hfloor(a)": lambda a, b: np.floor(a),
    "__hmax(a, b)": np.fmax,
}
EXPRESSIONS = dict.fromkeys(INTEGERS, ON_INTEGERS)
EXPRESSIONS |= {"half": ON_HALVES, "float": ON_FLOATS, "double": ON_FLOATS}


@pytest.fixture(
    scope="module",
    params=[
        75,
        120,
        pytest.param(90, marks=pytest.mark.slow),
        pytest.param(0, marks=pytest.mark.gpu),
    ],
)
def launch(request):
    """NVRTC has one code generator before sm_100, and another from there on. 0 is the real GPU."""
    source = Path(__file__).with_name("programs.cu").read_text()
    for number, (kind, expressions) in enumerate(EXPRESSIONS.items()):
        listed = ", ".join(f"T({expression})" for expression in expressions)
        source += f"EXPRESSIONS(expressions{number}, {kind}, {listed})\n"
    on_gpu = not request.param
    if on_gpu and find_gpu() is None:
        pytest.skip("there is no NVIDIA GPU here")
    ptx = compile_source(source, request.param or find_gpu().capability).ptx.decode()
    return lambda name, *arrays, **shape: run(ptx, [Launch(name, **shape)], arrays, on_gpu)[0]


def operands(dtype):
    random = np.random.default_rng(0)
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        values = random.integers(limits.min + 1, limits.max, (2, COUNT), dtype)
        values >>= random.integers(limits.bits - 1, size=values.shape, dtype=dtype)
        return np.where(values == 0, 3, values)
    # The huge ones take libdevice's slow paths, with their local arrays and calls.
    scales = 10.0 ** random.choice([-6, -1, 0, 0, 1, 4, 12, 30], (2, COUNT))
    values = random.standard_normal((2, COUNT)) * scales
    values[:, :25] = np.reshape(np.meshgrid(*[[0, 1, np.inf, -np.inf, np.nan]] * 2), (2, 25))
    return values.astype(dtype)


@pytest.mark.parametrize("kind", EXPRESSIONS)
@np.errstate(all="ignore")
def test_expressions(launch, kind):
    expressions, dtype = EXPRESSIONS[kind], np.dtype((INTEGERS | FLOATS)[kind])
    values, results = operands(dtype), np.zeros((len(expressions), COUNT), dtype)
    name = f"expressions{list(EXPRESSIONS).index(kind)}"
    _, results = launch(name, values, results, blocks=COUNT // THREADS, threads=THREADS)
    for (text, function), result in zip(expressions.items(), results, strict=True):
        if kind in INTEGERS:
            np.testing.assert_array_equal(result, function(*values), text)
            continue
        wanted, limits = function(*values.astype("f8")).astype(dtype), np.finfo(dtype)
        ulps = 0 if text in ARITHMETIC else 4  # The bound in CUDA's programming guide.
        tolerances = ulps * limits.eps, ulps * limits.smallest_subnormal
        np.testing.assert_allclose(result, wanted, *tolerances, err_msg=text)


@np.errstate(all="ignore")
def test_every_half_and_every_tie_between_two(launch):
    halves = np.arange(65536, dtype="u2").view("f2")
    ties = (halves.astype("f4") + np.roll(halves, 1)) / 2
    floats = np.stack([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)], 1)
    outputs = np.zeros(65536, "f4"), np.zeros(floats.shape, "f2")
    *_, widened, narrowed = launch("convert", halves, floats, *outputs, blocks=256, threads=256)
    np.testing.assert_array_equal(widened, halves.astype("f4"))
    np.testing.assert_array_equal(narrowed, floats.astype("f2"))


def test_shuffles_and_votes(launch):
    x = np.random.default_rng(0).integers(1, 100, 32, "i4")
    _, y = launch("exchange", x, np.zeros((7, 32), "i4"))
    lane = np.arange(32)
    sources = lane ^ 5, np.where(lane % 8 < 5, lane + 3, lane), np.where(lane < 2, lane, lane - 2)
    assert y[:4].tolist() == [x[source].tolist() for source in (*sources, lane // 16 * 16 + 3)]
    assert set(y[4].view("u4")) == {sum(int(v % 2) << n for n, v in enumerate(x))}
    assert set(y[5]) == {np.count_nonzero(x > 50)}
    assert set(y[6]) == {sum(math.factorial(v % 5) for v in x)}


def test_atomics(launch):
    (counts,) = launch("count", np.zeros(4, "i4"), blocks=3, threads=40)
    assert counts.tolist() == [120, 119, 3 * 40, np.float32(60).view("i4")]


def test_a_switch_a_call_and_a_local_array(launch):
    x = np.arange(32, dtype="i4")
    _, y = launch("dispatch", x, np.zeros(32, "i4"))
    assert y.tolist() == [
        (v * 3 % 16) ** 2 + (x[v % 8 + 1] * (v % 8 + 2) if v % 8 < 6 else -1) for v in x
    ]
