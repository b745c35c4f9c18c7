"""The host's faster routes, on more boxes than ONNX's node tests have."""

import numpy as np
import pytest

import harness
from tests.support import assert_close, check_build, expected, save

RANDOM = np.random.default_rng(0)


def test_suppression_over_many_blocks(tmp_path):
    text = """g (float[1,900,4] boxes, float[1,2,900] scores, int64[1] most, float[1] overlap)
        => (int64[?,3] kept) { kept = NonMaxSuppression(boxes, scores, most, overlap) }"""
    feeds = [
        {
            "boxes": RANDOM.random((1, 900, 4), np.float32),
            "scores": RANDOM.random((1, 2, 900), np.float32),
            "most": np.int64([most]),
            "overlap": np.float32([overlap]),
        }
        for most, overlap in ((0, 0.5), (3, 0), (200, 0.7), (5000, 0.3))
    ]
    check_build(save(text, tmp_path), tmp_path, "cpu", feeds)


@pytest.mark.parametrize("ratio", [0, 2])
def test_an_infinity_reaches_only_its_own_bins(tmp_path, ratio):
    text = f"""g (float[2,3,20,24] x, float[30,4] rois, int64[30] images) => (float[30,3,3,4] y) {{
        y = RoiAlign<output_height=3, output_width=4, sampling_ratio={ratio}>(x, rois, images) }}"""
    corners = RANDOM.random((30, 2), np.float32) * 20 - 3
    feeds = {
        "x": RANDOM.random((2, 3, 20, 24), np.float32),
        "rois": np.hstack([corners, corners + RANDOM.random((30, 2), np.float32) * 14]),
        "images": RANDOM.integers(2, size=30),
    }
    with harness.load(harness.compile(path := save(text, tmp_path), "cpu", tmp_path / "o")) as run:
        for value in (0.5, np.inf):
            feeds["x"][:, :, 9, 9] = value
            assert_close(run.run(None, feeds), expected(path, feeds))


def test_rows_picked_by_an_expanded_vector(tmp_path):
    text = """g (float[6,5,4] x, bool[5] on) => (float[] taken, float[] put) {
        found = NonZero(on)  rows = Transpose(found)
        sizes = Constant<value_ints=[3, 1, 4]>()  places = Expand(rows, sizes)
        taken = GatherElements<axis=-2>(x, places)
        put = ScatterElements<axis=1, reduction="add">(x, places, taken) }"""
    x = RANDOM.random((6, 5, 4), np.float32)
    feeds = [{"x": x, "on": np.arange(5) % step == 1} for step in (1, 2, 5)]
    check_build(save(text, tmp_path), tmp_path, "cpu", feeds)
