import numpy as np
import pytest

from harness.evaluate.compare import compare
from harness.evaluate.tolerance import Tolerance

RANDOM = np.random.default_rng(0)


def passes(actual, wanted, precision="fp32", **settings):
    (result,) = compare({"y": actual}, {"y": wanted}, Tolerance(precision), **settings)
    return result.passed


def detections(score_scale=1.0):
    boxes, scores = RANDOM.random((1, 4, 500)) * 640, RANDOM.random((1, 20, 500)) * score_scale
    return np.concatenate([boxes, scores], axis=1).astype(np.float32)


@pytest.mark.parametrize(("precision", "error"), [("fp32", 0.01), ("fp16", 0.09)])
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_a_wrong_score_cannot_hide_beside_a_box(precision, error, axes):
    wanted = detections()
    moved_box, wrong_score = wanted.copy(), wanted.copy()
    moved_box[0, 0, wanted[0, 0].argmax()] += error
    wrong_score[0, 9, 7] += error
    assert passes(moved_box.transpose(axes), wanted.transpose(axes), precision)
    assert not passes(wrong_score.transpose(axes), wanted.transpose(axes), precision)


def test_zeros_do_not_pass_for_small_values():
    wanted = detections(score_scale=1e-3)
    silent = wanted.copy()
    silent[:, 4:] = 0
    assert not passes(silent, wanted)
    assert not passes(silent[:, 4:], wanted[:, 4:], "fp16")


def test_a_logit_near_zero_is_no_kind_of_its_own():
    logits = RANDOM.standard_normal((1, 1000)).astype(np.float32) * 2
    nearest = np.abs(logits) == np.abs(logits).min()
    assert passes(logits + nearest * np.float32(1e-4), logits)
    assert not passes(logits + nearest * np.float32(3e-3), logits)


def test_a_bias_within_the_limit_is_still_a_fault():
    wanted = detections()[:, 4:]
    assert not passes(wanted + np.float32(0.04), wanted, "fp16")


def test_special_values_types_and_shapes():
    wanted = np.float32([1, np.inf, np.nan])
    assert passes(wanted.copy(), wanted)
    for wrong in (
        [np.nan, np.inf, np.nan],
        [1, -np.inf, np.nan],
        [1, np.inf, 0],
        [[1, np.inf, np.nan]],
    ):
        assert not passes(np.float32(wrong), wanted)
    assert not passes(wanted.astype(float), wanted)
    assert not passes(np.int64([2**60 + 1]), np.int64([2**60]), "fp16")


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

    def test_clear_ranks_may_not_swap(self):
        assert not self.verdict(*self.swapped(3, 10))

    def test_a_box_must_stay_with_its_score(self):
        assert not self.verdict(self.scores, self.swapped(3, 10)[1])

    def test_only_the_last_place_may_go_to_another_row(self):
        for row, verdict in ((19, True), (8, False)):
            boxes = self.wanted["boxes"].copy()
            boxes[row] += 50
            assert self.verdict(self.scores, boxes) == verdict
