"""Small models that stock TVM refuses or gets wrong."""

import re

import onnx
import pytest

from tests.support import check_build, defects, save


@pytest.mark.parametrize("case", defects("cpu"), ids=lambda path: path.parent.name)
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
