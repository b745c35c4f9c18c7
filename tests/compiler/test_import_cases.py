"""Small models that stock TVM refuses or gets wrong. The first line of each says what it holds."""

import re

import onnx
import pytest

from tests.support import CASES, check_build, save


@pytest.mark.parametrize("case", sorted((CASES / "import").iterdir()), ids=lambda path: path.stem)
def test_matches_onnxruntime(case, tmp_path):
    text = case.read_text()
    model = onnx.parser.parse_model(text)
    sizes = dict(re.findall(r"([^\s,=]+)=(\d+)", "".join(re.findall("# dims:(.*)", text))))
    shapes = {
        value.name: [
            d.dim_value or int(sizes.get(d.dim_param, 2)) for d in value.type.tensor_type.shape.dim
        ]
        for value in model.graph.input
    }
    check_build(save(model, tmp_path), tmp_path, "cpu", shapes=shapes, tolerance=1e-3)
