"""Building uses the real TensorRT-RTX. Loading needs a GPU, so there a mock plays the runtime."""

import json
import shutil
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

import harness
from harness import MachineError
from harness.artifact.store import Artifact
from harness.backends.tensorrt import builder as build
from harness.backends.tensorrt import engine, library
from harness.backends.tensorrt.library import RTX, STANDARD, TensorRt, find_tensorrt
from harness.backends.tensorrt.offload import backend
from harness.ops.dtypes import TensorSpec
from harness.support.machine import Gpu, find_gpu
from tests.support import ROOT, check_build, parse


def test_tf32_is_off_and_the_engine_can_be_captured():
    tensorrt = find_tensorrt("tensorrt_rtx")
    api = tensorrt.api
    config = build._configure(tensorrt, api.Builder(tensorrt.logger), 89)
    assert not config.get_flag(api.BuilderFlag.TF32)
    assert config.get_flag(api.BuilderFlag.REQUIRE_USER_ALLOCATION)
    assert config.get_compute_capability(0) == api.ComputeCapability.SM89


def test_a_silently_narrowed_interface_is_refused():
    model = parse("g (double[2] x) => (double[2] y) { y = Add(x, x) }").SerializeToString()
    interface = [TensorSpec(name, "float64", (2,)) for name in "xy"]
    with pytest.raises(build.RefusedError, match="type or shape of x, y"):
        build.build_engine(find_tensorrt(), model, interface)


@pytest.mark.skipif(find_gpu() is not None, reason="the engine would be built")
def test_a_tensorrt_that_needs_a_gpu_defers_its_engines(small_model, tmp_path, monkeypatch):
    standard = SimpleNamespace(__version__="10.13.0", ILogger=object)
    monkeypatch.setattr(backend, "find_tensorrt", lambda: TensorRt(STANDARD, standard))
    report, _ = check_build(small_model, tmp_path, "trt")
    assert [(region.onnx, region.engine) for region in report.regions] == [
        ("regions/region0.onnx", None)
    ]
    assert "engines_deferred" in [finding.kind for finding in report.findings]


def test_a_gpu_that_rtx_does_not_list_is_reported(small_model, tmp_path):
    report = harness.compile(small_model, "trt", tmp_path / "out", arch="sm_90")
    assert [finding.kind for finding in report.findings] == ["unlisted_gpu"]


class MockRuntime:
    """Opens any plan but those in `foreign`, as an engine with the region's interface."""

    def __init__(self, api, region):
        self.api, self.opened, self.foreign = api, [], []
        self.specs = {spec.name: spec for spec in (*region.inputs, *region.outputs)}

    def deserialize_cuda_engine(self, plan):
        if plan in self.foreign:
            self.foreign.remove(plan)  # An engine built again may have the same bytes.
            return None
        self.opened.append(plan)
        kernels = SimpleNamespace(deserialize=bool, serialize=lambda: b"kernels")
        config = SimpleNamespace(create_runtime_cache=lambda: kernels, set_runtime_cache=bool)
        context = SimpleNamespace(set_tensor_address=lambda _, at: at > 0, execute_async_v3=bool)
        return SimpleNamespace(
            num_io_tensors=len(self.specs),
            get_tensor_name=list(self.specs).__getitem__,
            get_tensor_dtype=lambda name: self.api.DataType.FLOAT,
            get_tensor_shape=lambda name: self.specs[name].shape,
            create_runtime_config=lambda: config,
            create_execution_context=lambda config: context,
        )


@pytest.fixture
def deployed(trt_artifact, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = Path(shutil.copytree(trt_artifact, tmp_path / "artifact"))
    (region,), api = Artifact.open(folder).manifest.regions, find_tensorrt().api
    runtime = MockRuntime(api, region)
    monkeypatch.setattr(api, "Runtime", lambda logger: runtime)
    return SimpleNamespace(
        folder=folder,
        plan=folder / region.engine,
        runtime=runtime,
        open=lambda: engine.open_region(Artifact.open(folder), region, 0),
    )


def test_the_artifacts_own_engine_is_used_and_failures_are_not_ignored(deployed, caplog):
    loaded = deployed.open().create_context()
    assert deployed.runtime.opened == [deployed.plan.read_bytes()] and not caplog.records
    loaded.enqueue([256, 512, 768], stream=1)
    with pytest.raises(MachineError, match="refuses the address"):
        loaded.enqueue([256, 0, 768], stream=1)
    with pytest.raises(MachineError, match="could not start"):
        loaded.enqueue([256, 512, 768], stream=0)


@pytest.mark.parametrize("fault", ["missing", "damaged", "another version", "another GPU"])
def test_an_unfit_engine_is_built_again_once_and_never_silently(deployed, caplog, fault):
    foreign = [deployed.plan.read_bytes()] * (fault == "another GPU")
    if fault == "missing":
        deployed.plan.unlink()
    elif fault == "damaged":
        deployed.plan.write_bytes(b"damaged")
    elif fault == "another GPU":
        deployed.runtime.foreign = list(foreign)
    else:
        manifest = json.loads((deployed.folder / "manifest.json").read_text())
        manifest["versions"]["tensorrt_rtx"] = "0.1"
        (deployed.folder / "manifest.json").write_text(json.dumps(manifest))
    deployed.open()
    deployed.runtime.foreign = foreign
    deployed.open()
    first, second = deployed.runtime.opened
    assert first == second and len(first) > 1000
    assert ["Building the engine" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize(("capability", "chosen"), [(89, RTX), (90, STANDARD), (87, STANDARD)])
def test_loading_takes_a_flavour_that_lists_the_gpu(monkeypatch, capability, chosen):
    standard = TensorRt(STANDARD, SimpleNamespace(__version__="10.13.0", ILogger=object))
    flavours = {STANDARD: standard, RTX: find_tensorrt(RTX)}
    monkeypatch.setattr(library, "installed_flavours", lambda: list(flavours))
    monkeypatch.setattr(library, "_open", flavours.get)
    monkeypatch.setattr(library, "find_gpu", lambda index: Gpu("mock", capability, 13))
    assert find_tensorrt(preferred=RTX).flavour == chosen
    monkeypatch.setenv("HARNESS_TENSORRT", RTX)
    assert find_tensorrt().flavour == RTX


@pytest.mark.parametrize(
    ("is_jetson", "advice"), [(False, r"relax-harness\[tensorrt\]"), (True, "JetPack provides")]
)
def test_a_failed_load_on_an_unlisted_gpu_names_the_cause(deployed, monkeypatch, is_jetson, advice):
    deployed.runtime.deserialize_cuda_engine = lambda plan: None
    monkeypatch.setattr(engine, "find_gpu", lambda index: Gpu("mock", 87, 13))
    monkeypatch.setattr(library, "is_jetson", lambda: is_jetson)
    with pytest.raises(MachineError, match=rf"does not support mock \(sm_87\).*{advice}"):
        deployed.open()


@pytest.mark.parametrize(("kernel", "is_needed"), [("6.8.12-tegra", False), ("6.8.0-nvidia", True)])
def test_the_extra_leaves_tensorrt_to_jetpack(kernel, is_needed):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    (wanted,) = [r for r in map(Requirement, extras["tensorrt"]) if r.name == "tensorrt"]
    machine = {"platform_machine": "aarch64", "platform_release": kernel}
    assert wanted.marker.evaluate(machine) == is_needed
