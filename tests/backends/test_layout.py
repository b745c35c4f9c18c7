import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.transforms.layout import Layout


def places(layout):
    return np.broadcast_to(layout.index(*np.indices(layout.shape)), layout.shape)


@settings(max_examples=300)
@given(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4), st.data())
def test_layouts_follow_numpy(shape, data):
    array, layout = np.arange(math.prod(shape)).reshape(shape), Layout.dense(shape)
    for move in data.draw(
        st.lists(st.sampled_from(["permute", "reshape", "slice", "repeat"]), max_size=5)
    ):
        axis = data.draw(st.integers(0, array.ndim - 1))
        if move == "permute":
            order = data.draw(st.permutations(range(array.ndim)))
            array, layout = array.transpose(order), layout.permute(order)
        elif move == "reshape":
            first = data.draw(st.sampled_from([n for n in range(1, 13) if array.size % n == 0]))
            array = array.reshape(first, -1)
            layout = layout.reshape(array.shape)
        elif move == "slice":
            start, step = (
                data.draw(st.integers(0, array.shape[axis] - 1)),
                data.draw(st.integers(1, 2)),
            )
            array = array.take(range(start, array.shape[axis], step), axis)
            layout = layout.slice(axis, start, array.shape[axis], step)
        else:
            array, layout = array.repeat(2, axis), layout.repeat(axis, 2)
        if layout is None:
            return
        np.testing.assert_array_equal(places(layout), array)


def test_a_pixel_shuffle_needs_no_copy():
    shuffled = Layout.dense((3, 5, 2, 2, 8)).permute((0, 2, 1, 3, 4)).reshape((6, 10, 8))
    assert shuffled is not None and shuffled.is_contiguous(2)
