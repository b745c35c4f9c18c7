"""Nodes that TensorRT refuses in one form and takes in another stay in their region."""

from dataclasses import replace

import numpy as np
import pytest

import harness
from harness.backends.tensorrt.offload import table
from models.network import Network
from tests.support import assert_close, check_build, load, parse, random_feeds, save


def check_one_region(path, folder, **options):
    report, _ = check_build(path, folder, "trt", **options)
    assert (len(report.regions), report.fallback) == (1, [])
    assert report.regions[0].engine


def test_forms_that_are_always_used(tmp_path):
    nodes = [
        "MatMul(v, stack)",
        "MatMul(x, v)",
        "MatMul(v, v)",
        "Softmax(v)",
        "LogSoftmax(v)",
        "ArgMax<keepdims=0>(v)",
        "ArgMin(v)",
        "Identity(top)",
        "Identity(places)",
        "MaxPool<kernel_shape=[2,3], dilations=[3,2], strides=[2,1], pads=[1,2,0,1]>(x)",
        "MaxPool<kernel_shape=[1,2], dilations=[1,3], strides=[2,2], ceil_mode=1>(x)",
        "AveragePool<kernel_shape=[2,2], dilations=[2,3], pads=[1,0,1,1]>(x)",
        "Equal(p, q)",
        "Relu(lower)",
        "Cast<to=7>(bytes)",
    ]
    text = f"""g (float[7] v, float[1,2,7,3] stack, float[1,2,6,7] x, bool[9] p, bool[9] q,
        int32[9] n, uint8[9] bytes) => ({", ".join(f"float[] y{n}" for n in range(len(nodes)))})
        <int64[1] k = {{3}}, int32[9] half = {{1,1,1,1,0,0,-1,-1,-1}}> {{
        top, places = TopK(v, k)  lower = Sub(n, half)
        {" ".join(f"y{n} = {node}" for n, node in enumerate(nodes))} }}"""
    check_one_region(save(untyped(text, 19), tmp_path), tmp_path)


def untyped(text, opset=17):
    model = parse(text, opset)
    for output in model.graph.output:
        output.ClearField("type")
    return model


def added_to_one_channel():
    """TensorRT-RTX fails on the convolution only together with the nodes behind it."""
    net = Network()
    x, outputs = net.input("x", net.random.random((2, 4, 1), np.float32)), {}
    for n, source in enumerate(("Relu", "Tanh")):
        weights = net.random.standard_normal((1, 4, 1), np.float32)
        shifted = net.op("Add", net.op("Conv", net.op(source, x), weights), np.float32([n + 0.5]))
        outputs[f"y{n}"] = net.op("Sigmoid", shifted)
    return net.model(outputs)


def strided_and_dilated():
    net = Network()
    x = net.input("x", net.random.random((1, 4, 5, 3), np.float32))
    weights, bias = (net.random.standard_normal(s, np.float32) for s in ((4, 3, 3, 2), 6))
    window = {"strides": [2, 1], "dilations": [2, 3], "pads": [1, 0, 2, 1], "group": 2}
    y = net.op("ConvTranspose", net.op("Relu", x), weights, bias, output_padding=[1, 0], **window)
    return net.model({"y": net.op("Tanh", y)})


@pytest.mark.parametrize("network", [added_to_one_channel, strided_and_dilated])
def test_an_alternative_is_tried_before_the_region_is_split(tmp_path, network):
    check_one_region(save(network(), tmp_path), tmp_path)


def test_a_node_goes_back_to_tvm_when_its_alternatives_are_refused_too(tmp_path, monkeypatch):
    def unknown(graph, call):
        return graph.node("Det", *call.args)

    monkeypatch.setitem(
        table.TABLE, "relax.tanh", replace(table.TABLE["relax.tanh"], export=unknown)
    )
    monkeypatch.setitem(table.ALTERNATIVES, "relax.tanh", [unknown])
    text = "g (float[2,2] x) => (float[2,2] y) { a = Relu(x)  [odd] y = Tanh(a) }"
    report = harness.compile(save(text, tmp_path), "trt", tmp_path / "out")
    assert [item.node for item in report.fallback] == ["odd"]


EQUATIONS = {
    "bhqd,bhkd->bhqk": [(2, 3, 5, 4), (2, 3, 6, 4)],
    "...ij,...jk": [(2, 1, 3, 4), (1, 5, 4, 2)],
    "ij, jk, kl -> li": [(2, 3), (3, 4), (4, 5)],
    "bij,bjk->bik": [(1, 2, 3), (4, 3, 2)],
    "i,j->ji": [(3,), (4,)],
    "i,i": [(5,), (5,)],
    "ijk,jl->l": [(2, 3, 4), (3, 5)],
    "iji->ij": [(3, 2, 3)],
    "...ii->...": [(2, 3, 3)],
    "bA": [(2, 3)],
    "ij,ij->ij": [(2, 1), (2, 3)],
}


@pytest.mark.parametrize("target", ["cpu", "trt", pytest.param("cuda", marks=pytest.mark.slow)])
def test_einsum(tmp_path, target):
    inputs, nodes = [], []
    for n, (equation, shapes) in enumerate(EQUATIONS.items()):
        names = [f"x{n}_{m}" for m in range(len(shapes))]
        inputs += [f"float{list(shape)} {name}" for shape, name in zip(shapes, names, strict=True)]
        nodes.append(f'y{n} = Einsum<equation="{equation}">({", ".join(names)})')
    outputs = ", ".join(f"float[] y{n}" for n in range(len(nodes)))
    text = f"g ({', '.join(inputs)}) => ({outputs}) {{ {' '.join(nodes)} }}"
    report = harness.compile(save(text, tmp_path), target, tmp_path / "out")
    with load(report) as session:
        feeds = random_feeds(session.get_inputs())
        operands = iter(feeds.values())
        # ONNX Runtime refuses some of these.
        wanted = [np.einsum(e, *(next(operands) for _ in s)) for e, s in EQUATIONS.items()]
        assert_close(session.run(None, feeds), wanted)
    assert (len(report.regions), report.fallback) == (target == "trt", [])
