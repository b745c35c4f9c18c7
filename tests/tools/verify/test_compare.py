import numpy as np
import pytest

from harness.tools.verify.compare import compare
from harness.tools.verify.limits import limit_of
from harness.tools.verify.tolerance import Tolerance

RANDOM = np.random.default_rng(0)


def verdict(actual, wanted, noise=None, tolerance=None):
    """`noise` is the standard deviation of the reference's rounding errors."""
    tolerance, limits = tolerance or Tolerance("fp32"), None
    if noise is not None:
        limits = {"y": limit_of(wanted, tolerance, {}, "y", [errors(noise) for _ in range(8)])}
    return compare({"y": actual}, {"y": wanted}, tolerance, limits=limits)[0]


def passes(*arguments, **settings):
    return verdict(*arguments, **settings).passed


def errors(noise):
    return np.asarray(noise * RANDOM.standard_normal(np.shape(noise)), np.float32)


def detections(score_scale=1.0):
    boxes, scores = RANDOM.random((1, 4, 500)) * 640, RANDOM.random((1, 20, 500)) * score_scale
    return np.concatenate([boxes, scores], axis=1).astype(np.float32)


@pytest.mark.parametrize(("noise", "error"), [(None, 0.01), (1e-3, 0.09)])
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_a_wrong_score_cannot_hide_beside_a_box(noise, error, axes):
    wanted = detections()
    moved_box, wrong_score = wanted.copy(), wanted.copy()
    moved_box[0, 0, wanted[0, 0].argmax()] += error
    wrong_score[0, 9, 7] += error
    wanted = wanted.transpose(axes)
    assert passes(moved_box.transpose(axes), wanted, noise and noise * wanted)
    assert not passes(wrong_score.transpose(axes), wanted, noise and noise * wanted)


def test_zeros_do_not_pass_for_small_values():
    wanted = detections(score_scale=1e-4)
    wanted[0, 4:, 0] = 0.9
    silent = np.where(wanted > 1e-4, wanted, 0)
    assert not passes(silent, wanted) and not passes(silent, wanted, 1e-2 * wanted)


def test_a_logit_near_zero_has_the_error_of_the_others():
    logits = RANDOM.standard_normal((1, 1000)).astype(np.float32) * 2
    nearest = np.abs(logits) == np.abs(logits).min()
    assert passes(logits + nearest * np.float32(1e-4), logits)
    assert not passes(logits + nearest * np.float32(1e-3), logits)


@pytest.mark.parametrize("shape", [(), (2,), (1, 10), (3, 1000), (2, 16, 64), (1, 8, 20, 20)])
def test_noise_of_the_measured_size_passes(shape):
    for _ in range(20):
        wanted = np.maximum(errors(np.ones(shape)), -0.5, dtype=np.float32)
        noise = 2e-3 * np.exp(errors(np.ones(shape)) / 2)
        result = verdict(np.asarray(wanted + 1.5 * errors(noise)), np.asarray(wanted), noise)
        assert result.passed, result.note


@pytest.mark.parametrize(
    ("fault", "note"),
    [
        (lambda y: y + 0.015, "the bias in the whole output"),
        (lambda y: y * 1.02, "the error of scale in"),
        (lambda y: y + np.sign(errors(np.ones(y.shape))) * 0.04, "the mean error in"),
        (lambda y: y + (np.arange(32) == 5)[:, None] * np.float32(0.04), "in [:, 5, :]"),
        (lambda y: y + (np.arange(64) == 9) * np.float32(0.04), "in [:, :, 9]"),
    ],
)
def test_errors_that_each_pass_may_add_up_to_a_fault(fault, note):
    wanted, noise = errors(np.ones((4, 32, 64))), np.full((4, 32, 64), 0.01)
    result = verdict(fault(wanted), wanted, noise)
    assert not result.passed and result.tolerance_used < 1 and note in result.note


def test_no_noise_excuses_zeros():
    wanted = errors(np.ones(500))
    assert "no match at any noise" in verdict(wanted * 0, wanted, np.full(500, 3)).note


def test_special_values_types_and_shapes():
    wanted = np.float32([1, np.inf, np.nan])
    assert passes(wanted.copy(), wanted)
    for wrong in (
        [np.nan, np.inf, np.nan],
        [1, -np.inf, np.nan],
        [1, np.inf, 0],
        [[1, np.inf, np.nan]],
    ):
        assert not passes(np.float32(wrong), wanted, np.ones(3))
    assert not passes(wanted.astype(float), wanted)
    assert not passes(np.int64([2**60 + 1]), np.int64([2**60]), np.zeros(1))


@pytest.mark.parametrize("tolerance", [Tolerance("fp32"), Tolerance("fp16", atol=1)])
def test_all_nan_is_no_match(tolerance):
    nothing = np.full((2, 3), np.nan, np.float32)
    assert "all NaN" in verdict(nothing, nothing, tolerance=tolerance).note
    assert not passes(nothing, nothing, tolerance=tolerance)


def test_given_tolerances_are_numpys():
    pair = {"y": np.float32([10.5])}, {"y": np.float32([10])}
    verdicts = [compare(*pair, Tolerance("fp32", 0, rtol))[0].passed for rtol in (0.04, 0.06)]
    assert verdicts == [False, True]


class TestRankedRows:
    scores = np.linspace(0.9, 0.1, 20, dtype=np.float32)
    scores[[4, 19]] = scores[[3, 18]] - np.float32(1e-6)
    wanted = {"scores": scores, "boxes": RANDOM.random((20, 4), np.float32) * 600}  # noqa: RUF012

    def verdict(self, scores, boxes, ranked=True):
        counts = {name: {20} for name in self.wanted} if ranked else {}
        actual = {"scores": scores, "boxes": boxes}
        return all(r.passed for r in compare(actual, self.wanted, Tolerance("fp32"), counts))

    def swapped(self, a, b):
        order = np.arange(20)
        order[[a, b]] = b, a
        return self.scores[order], self.wanted["boxes"][order]

    def test_near_ties_may_swap_but_only_behind_a_ranking(self):
        assert self.verdict(*self.swapped(3, 4))
        assert not self.verdict(*self.swapped(3, 4), ranked=False)

    def test_a_mask_must_stay_with_its_row_to_the_last_pixel(self):
        wanted = {"masks": RANDOM.random((20, 30, 40), np.float32), "scores": self.scores}
        order = [0, 1, 2, 4, 3, *range(5, 20)]
        actual = {name: array[order] for name, array in wanted.items()}
        counts = dict.fromkeys(wanted, frozenset({20}))
        assert all(r.passed for r in compare(actual, wanted, Tolerance("fp32"), counts))
        actual["masks"][3, -1, -1] += 0.5
        assert not all(r.passed for r in compare(actual, wanted, Tolerance("fp32"), counts))

    @pytest.mark.parametrize("count", [1, 20])
    def test_a_mask_may_not_be_upside_down(self, count):
        masks = (RANDOM.random((count, 30, 40)) > 0.5).astype(np.uint8)
        wanted = {"masks": masks, "scores": self.scores[:count]}
        counts = dict.fromkeys(wanted, frozenset({None}))
        results = compare(wanted | {"masks": masks[:, ::-1]}, wanted, Tolerance("fp32"), counts)
        assert [r.passed for r in results] == [False, True]

    def test_clear_ranks_may_not_swap(self):
        assert not self.verdict(*self.swapped(3, 10))

    def test_a_box_must_stay_with_its_score(self):
        assert not self.verdict(self.scores, self.swapped(3, 10)[1])

    def test_only_the_last_place_may_go_to_another_row(self):
        for row, verdict in ((19, True), (8, False)):
            boxes = self.wanted["boxes"].copy()
            boxes[row] += 50
            assert self.verdict(self.scores, boxes) == verdict
