import numpy as np
import onnx_ir as ir

from models.network import Network
from models.yolo11 import yolo11n_seg
from tests.support import prepared, save


def types_by_operator(model):
    found = {}
    for node in model.graph:
        found.setdefault(node.op_type, []).append(node.inputs[0].dtype.numpy().name)
    return found


def test_layers_narrow_while_the_interface_softmax_and_box_decoding_do_not(tmp_path):
    model, _ = prepared(save(yolo11n_seg(64), tmp_path), precision="fp16")
    types = types_by_operator(model)
    assert {v.dtype for v in (*model.graph.inputs, *model.graph.outputs)} == {ir.DataType.FLOAT}
    assert types["Conv"].count("float16") == 99
    assert {*types["Softmax"], *types["Sub"], *types["Div"]} == {"float32"}


def test_norms_and_routers_stay_wide(tmp_path):
    net = Network()
    x = net.layer("MatMul", net.input("x", net.random.random((4, 16), np.float32)), (16, 16))
    centred = net.op("Sub", x, net.op("ReduceMean", x, axes=[1]))
    variance = net.op("ReduceMean", net.op("Pow", centred, 2.0), axes=[1])
    x = net.op("Div", centred, net.op("Sqrt", net.op("Add", variance, 1e-5)))
    _, experts = net.ops("TopK", [net.layer("MatMul", x, (16, 8)), [2]], 2)
    model, _ = prepared(save(net.model({"experts": experts}), tmp_path), precision="fp16")
    types = types_by_operator(model)
    assert types["MatMul"] == ["float16", "float32"]
    assert {*types["Sub"], *types["Pow"], *types["Sqrt"], *types["Div"]} == {"float32"}


def test_the_range_scan_names_what_would_overflow(tmp_path):
    text = "g (float[4] x) => (float[4] y) { [square] s = Mul(x, x)  [root] y = Sqrt(s) }"
    path, large = save(text, tmp_path), {"x": np.full(4, 300, np.float32)}
    model, diagnostics = prepared(path, precision="fp16", samples=[large])
    assert [(f.kind, f.node) for f in diagnostics.findings] == [
        ("fp16_range", "square"),
        ("fp16_range", "root"),
    ]
    assert types_by_operator(model)["Mul"] == ["float32"]
    assert types_by_operator(prepared(path, precision="fp16")[0])["Mul"] == ["float16"]
