"""ONNX Runtime's attention operators, against its own kernels."""

import numpy as np
import pytest

import harness
from harness import InputError
from tests.ops.nodes import RANDOM, Case, Fixed, integers, normal, weights
from tests.support import save

B, S, P, HEADS, SIZE = 2, 19, 5, 4, 16
D = HEADS * SIZE


def mask(*shape):
    kept = RANDOM.integers(2, size=shape).astype(np.int32)
    kept[..., 0] = 1
    return kept


def attention(*rest, sizes=(D, D, D), **attributes):
    projection = weights(24, sum(sizes)), weights(sum(sizes))
    return Case("ms.Attention", normal(B, S, 24), *projection, *rest, num_heads=HEADS, **attributes)


def multi_head(*inputs, **attributes):
    return Case("ms.MultiHeadAttention", *inputs, num_heads=HEADS, **attributes)


def tables(width):
    angles = np.outer(np.arange(40), 100.0 ** -(np.arange(width) / width)).astype(np.float32)
    return Fixed(np.cos(angles)), Fixed(np.sin(angles))


def grouped(length, stored, ends, *rest, total=None, packed=False, **attributes):
    batch, total = len(ends), Fixed(np.int32(total or stored + length))
    parts = [normal(batch, length, heads * SIZE) for heads in (HEADS, 2, 2)]
    parts = [np.concatenate(parts, 2), None, None] if packed else parts
    past = [normal(batch, 2, stored, SIZE) if stored else None for _ in range(2)]
    inputs = *parts, *past, np.int32(ends) - 1, total, *rest
    attributes = {"outputs": "ykv", "num_heads": HEADS, "kv_num_heads": 2} | attributes
    return Case("ms.GroupQueryAttention", *inputs, **attributes)


def quantised(scale, zero, *past, **attributes):
    inputs = integers(np.uint8, B, S, 24), Fixed(integers(np.uint8, 24, 3 * D)), weights(3 * D)
    scales, zeros = (np.float32(0.01), Fixed(scale)), (np.uint8(120), Fixed(zero))
    return Case(
        "ms.QAttention",
        *inputs,
        *scales,
        mask(B, S + P * len(past)),
        *zeros,
        *past,
        num_heads=HEADS,
        **attributes,
    )


X = [normal(B, S, D) for _ in range(3)]
CASES = [
    attention(),
    attention(np.int32([S, 7])),
    attention(np.int32([S, 11, 3, 0])),
    attention(np.int32([0, 7]), mask_filter_value=-100.0),
    attention(mask(B, S), scale=0.1),
    attention(mask(B, S, S)),
    attention(None, None, normal(1, HEADS, S, S)),
    attention(sizes=(D, D, 2 * D), qkv_hidden_sizes=[D, D, 2 * D]),
    attention(mask(B, S + P), normal(2, B, HEADS, P, SIZE), outputs="yp", unidirectional=1),
    attention(np.int32(np.arange(S) >= [[4], [0]]), unidirectional=1),
    quantised(np.float32(0.002), np.uint8(128)),
    quantised(
        RANDOM.uniform(0.001, 0.003, 3 * D).astype(np.float32),
        integers(np.uint8, 3 * D) // 8 + 112,
        normal(2, B, HEADS, P, SIZE),
        outputs="yp",
        unidirectional=1,
    ),
    multi_head(*X, weights(3 * D), mask(B, S), normal(B, 1, S, S)),
    multi_head(X[0], normal(B, 7, D), normal(B, 7, 2 * D), weights(4 * D), np.int32([7, 3])),
    multi_head(X[0], *normal(2, B, HEADS, 7, SIZE)),
    multi_head(
        *X, None, None, None, *normal(2, B, HEADS, P, SIZE), outputs="ykv", unidirectional=1
    ),
    Case("ms.RotaryEmbedding", X[0], np.int64([3]), *tables(8)),
    Case("ms.RotaryEmbedding", X[0], RANDOM.integers(40, size=(B, S)), *tables(8), interleaved=1),
    Case("ms.RotaryEmbedding", normal(B, HEADS, S, SIZE), np.int64([0]), *tables(8)),
    Case(
        "ms.RotaryEmbedding", X[0], np.int64([2]), *tables(4), rotary_embedding_dim=8, num_heads=4
    ),
    grouped(S, 0, [S, S]),
    grouped(S, 0, [S], *tables(8), do_rotary=1, packed=True),
    grouped(1, P, [P + 1, 3], *tables(8), do_rotary=1, rotary_interleaved=1),
    grouped(3, P, [P + 3], *tables(8), do_rotary=1, softcap=1.5, scale=0.5),
    grouped(S, 0, [S], local_window_size=4),
    grouped(1, 12, [7, 9], total=9),
    grouped(1, P, [P + 1] * 2, *tables(8), np.int64([[9], [2]]), do_rotary=1),
    grouped(S, 0, [S], None, None, None, normal(1, HEADS, S, S), smooth_softmax=1),
    grouped(S, 0, [S], None, None, None, None, weights(HEADS)),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_onnxruntime(case, tmp_path):
    case.check(tmp_path, opset=(11, 17, 21)[CASES.index(case) % 3])


@pytest.mark.parametrize("target", ["cuda", "trt"])
@pytest.mark.parametrize("index", [8, 22])
def test_on_a_gpu(index, target, tmp_path):
    CASES[index].check(tmp_path, target)


def test_packed_heads_give_what_separate_ones_do(tmp_path):
    """ONNX Runtime has no CPU kernel for them."""
    wanted, *_ = multi_head(*X).run(tmp_path)
    packed = np.stack([x.reshape(B, S, HEADS, SIZE) for x in X], 3)
    multi_head(packed).check(tmp_path, wanted=wanted)
    multi_head(X[0], packed[:, :, :, 1:]).check(tmp_path, wanted=wanted)


def test_relative_position_bias(tmp_path):
    """Each bucket holds its number. The expected ones are T5's, with 8 buckets for each way."""
    table = np.tile(np.arange(16, dtype=np.float32), 2).reshape(16, 2)
    length = Fixed(np.int64(20))
    case = Case(
        "ms.RelativePositionBias", table, length, length, max_distance=16, is_bidirectional=1
    )
    ((bias,), *_), behind = case.run(tmp_path), [0, 1, 2, 3, 4, 4, 5, 5, 6, 6, 6, 6, 7, 7, 7, 7, 7]
    assert bias.shape == (1, 2, 20, 20)
    assert bias[0, 1, :17, 0].tolist() == behind
    assert bias[0, 0, 0, 1:17].tolist() == [8 + bucket for bucket in behind[1:]]


@pytest.mark.parametrize("ends", [[P + 4], [2]])
def test_a_length_that_does_not_fit_the_cache_is_an_error(ends, tmp_path):
    with pytest.raises(InputError, match=r"Node 'node.*out of range"):
        grouped(3, P, ends).run(tmp_path)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (attention(do_rotary=1), "attribute do_rotary is not"),
        (attention(from_a_later_release=2), "attribute from_a_later_release is not"),
        (attention(None, None, None, np.int32(3)), "input 6, 'x6', is not"),
        (Case("ms.Attention", X[0], weights(D, 3 * D)), "it has no num_heads"),
        (Case("ms.Attention", X[0], num_heads=2), "do not fit"),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_and_not_ignored(case, reason, tmp_path):
    with pytest.raises(InputError, match=f"'node'.*{reason}"):
        harness.compile(save(case.model()[0], tmp_path), "cpu", tmp_path / "out")
