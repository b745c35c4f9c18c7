import numpy as np
import onnx

from harness import backend
from tests.support import parse


def test_it_specialises_on_shapes_and_on_nothing_else():
    text = """g (float[6] x, int64[2] shape, float k) => (float[?,?] y) {
        r = Reshape(x, shape)  y = Mul(r, k) }"""
    model, x = backend.prepare(parse(text)), np.arange(6, dtype=np.float32)
    assert model.specialised_on == {"shape"}
    for shape, k in (((2, 3), 2), ((3, 2), 2), ((3, 2), 5)):
        np.testing.assert_array_equal(
            model.run([x, np.int64(shape), np.float32(k)]).y, x.reshape(shape) * k
        )


def test_run_node():
    (y,) = backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [np.float32([1, -2])])
    assert y.tolist() == [-1, 2]
