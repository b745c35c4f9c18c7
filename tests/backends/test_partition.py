import numpy as np
import onnx
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

import harness
from harness.backends.tensorrt.offload.partition import partition
from harness.frontend import ort
from harness.frontend.importer import import_model
from models.network import Network
from tests.support import assert_close, check_build, defects, expected, prepared, save

HOST = ("LeakyRelu", "Gather")
RELAX_HOST = ["relax.nn.leakyrelu", "relax.take"]
GRAPHS = defects("partition")


def stage_count(model):
    """One more than the most times that a path leaves TensorRT."""
    places, stages = {}, set()
    for node in model.graph.node:
        offloaded = node.op_type not in HOST
        sources = [places[name] for name in node.input if name in places]
        stage = max((n + (inside and not offloaded) for n, inside in sources), default=0)
        places.update(dict.fromkeys(node.output, (stage, offloaded)))
        stages |= {stage} if offloaded else set()
    return len(stages)


def feeds_for(model):
    random = np.random.default_rng(0)
    shapes = {
        v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in model.graph.input
    }
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def run_with_stock_tvm(module, feeds):
    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    results = machine["main"](*map(tvm.runtime.tensor, feeds.values()))
    return [result.numpy() for result in ([results] if hasattr(results, "numpy") else results)]


def play_with_onnxruntime(region):
    session = ort.open_session(region.exported.model)
    names = [spec.name for spec in region.exported.inputs]

    def call(*tensors):
        results = session.run(None, {n: t.numpy() for n, t in zip(names, tensors, strict=False)})
        for tensor, result in zip(tensors[len(names) :], results, strict=True):
            tensor.copyfrom(result)

    tvm.register_global_func(region.symbol, call, override=True)


def regions_of(module):
    return [f for f in module.functions.values() if f.attrs.get("Codegen") == "tensorrt"]


def as_plain_relax(module):
    """Regions and composites as ordinary functions, so that stock TVM can compute them."""
    for name, function in module.functions_items():
        if "Codegen" in function.attrs:
            module[name] = function.without_attr("Codegen").without_attr("global_symbol")
    return relax.transform.InlinePrivateFunctions()(relax.transform.LambdaLift()(module))


@st.composite
def wired_graphs(draw):
    net = Network()
    tensors = [net.input("x", net.random.random((1, 4, 3, 3), np.float32))]
    for _ in range(draw(st.integers(4, 14))):
        kind = draw(st.sampled_from(["Add", "Mul", "Tanh", "Conv", "Halves", *HOST]))
        a, b = (draw(st.sampled_from(tensors[::-1])) for _ in range(2))
        if kind == "Halves":
            halves = net.split(a, [2, 2])[0], net.split(b, [2, 2])[1]
            tensors.append(net.op("Concat", *halves, axis=1))
        elif kind == "Gather":
            tensors.append(net.op(kind, a, [3, 2, 1, 0], axis=1))
        elif kind == "Conv":
            tensors.append(net.op(kind, a, net.random.random((4, 4, 1, 1), np.float32) - 0.5))
        else:
            tensors.append(net.op(kind, *([a, b] if kind in ("Add", "Mul") else [a])))
    return net.model({f"y{index}": tensor for index, tensor in enumerate(tensors[-3:])})


@pytest.mark.parametrize("case", GRAPHS, ids=lambda path: path.parent.name)
def test_hard_graphs_build_and_match(case, tmp_path):
    model = onnx.parser.parse_model(case.read_text())
    report, _ = check_build(save(model, tmp_path), tmp_path, "trt", exclude=HOST)
    assert len(report.regions) <= stage_count(model)
    assert all(region.engine for region in report.regions)


@settings(max_examples=40)
@given(wired_graphs())
def test_random_graphs(tmp_path_factory, model):
    path, feeds = save(model, tmp_path_factory.mktemp("wired")), feeds_for(model)
    result = partition(import_model(prepared(path)[0]), HOST, False, None)
    assert relax.analysis.check_well_formed(result.module)
    assert len(result.regions) <= stage_count(model)
    for region in result.regions:
        play_with_onnxruntime(region)
    assert_close(run_with_stock_tvm(result.module, feeds), expected(path, feeds))


def check_drop_in(model, folder):
    module = harness.partition_for_tensorrt(from_onnx(model), exclude=RELAX_HOST)
    assert relax.analysis.check_well_formed(module)
    assert len(regions_of(module)) <= stage_count(model)
    assert "tensorrt.nn.leakyrelu" not in module.script()
    feeds = feeds_for(model)
    actual = run_with_stock_tvm(as_plain_relax(module), feeds)
    assert_close(actual, expected(save(model, folder), feeds))


@pytest.mark.parametrize("case", GRAPHS, ids=lambda path: path.parent.name)
def test_the_drop_in_on_hard_graphs_from_the_stock_importer(case, tmp_path):
    check_drop_in(onnx.parser.parse_model(case.read_text()), tmp_path)


@settings(max_examples=15)
@given(wired_graphs())
def test_the_drop_in_on_random_graphs(tmp_path_factory, model):
    check_drop_in(model, tmp_path_factory.mktemp("wired"))


def test_the_drop_in_marks_regions_as_tvm_does(small_model):
    module = harness.partition_for_tensorrt(from_onnx(onnx.load(small_model)))
    (region,) = regions_of(module)
    assert region.attrs["global_symbol"].endswith("_tensorrt")
    assert '"Composite": "tensorrt.nn.conv2d"' in module.script()
    with pytest.raises(harness.InputError, match=r"relax\.nn\.leakyrelu"):
        harness.partition_for_tensorrt(module, exclude=["relax.nn.leaky_relu"])
