import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import harness
from harness.support.machine import find_gpu
from harness.tools.bundle.write import write_bundle
from tests.c_builds import QEMU, built, c_bundle, cmake, cuda_driver, needs_cross_tools
from tests.support import ROOT, assert_close, cli_json, expected, save


@pytest.fixture(scope="module")
def bundle(cpu_artifact, tmp_path_factory):
    return c_bundle(cpu_artifact, tmp_path_factory.mktemp("c") / "a b")


@pytest.fixture(scope="module")
def run(bundle):
    def harness_run(*arguments, status=0, program=None):
        command = [*(program or [built(bundle) / "harness-run"]), *arguments, "--json"]
        result = subprocess.run(command, capture_output=True, env={})
        assert result.returncode == status, (result.stdout, result.stderr)
        return json.loads(result.stdout)

    return harness_run


def bundled(model, folder, target="cpu", samples=(), **options):
    """The bundle's artifact."""
    report = harness.compile(model, target, folder / "built", **options)
    write_bundle(report.artifact, folder / "bundle", None, samples, None, "c")
    return folder / "bundle" / "artifact"


def needed(binary):
    return set(re.findall(r"NEEDED.*\[(.*)]", subprocess.getoutput(f"readelf -d '{binary}'")))


def test_it_lists_runs_verifies_and_times(bundle, run, small_model, tmp_path):
    artifact = bundle / "artifact"
    assert [tensor["shape"] for tensor in run(artifact)["outputs"]] == [
        [1, 4, 16, 16],
        [1, 8, 8, 8],
    ]
    assert run(artifact, "--verify")["proof"] == ["run on the CPU"]
    assert run(artifact, "--bench", "--duration=0.01")["calls"] >= 3
    x = np.random.default_rng(0).random((1, 3, 8, 8), np.float32)
    for saved in (x, np.asfortranarray(x)):
        np.save(tmp_path / "x=1.npy", saved)
        run(artifact, "--input", f"x={tmp_path}/x=1.npy", "--output-dir", tmp_path / "out")
        results = [np.load(tmp_path / "out" / f"{n}.npy") for n in range(2)]
        assert_close(results, expected(small_model, {"x": x}))


def test_it_links_only_tvm_and_the_c_libraries(bundle):
    names = {name for file in built(bundle).glob("lib*.so") for name in needed(file)}
    names |= needed(built(bundle) / "harness-run") | needed(bundle / "artifact" / "model.so")
    assert {re.sub(r"[-.].*", "", name) for name in names} <= {
        *("libharness", "libtvm_ffi", "libtvm_runtime", "libstdc++", "libgcc_s", "libc", "libm"),
        *("libdl", "libpthread", "librt", "ld"),
    }


def test_the_example(bundle, small_model):
    printed = subprocess.check_output([built(bundle) / "example", bundle / "artifact"], env={})
    firsts = list(map(float, re.findall(rb"starting with (\S+)", printed)))
    wanted = expected(small_model, {"x": np.zeros((1, 3, 8, 8), np.float32)})
    assert firsts == pytest.approx([y.flat[0] for y in wanted], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["add_subdirectory", "find_package"])
def test_another_project_imports_it(bundle, how, tmp_path):
    if how == "find_package":
        cmake(bundle, tmp_path / "first")
        install = ["cmake", "--install", tmp_path / "first", "--prefix", tmp_path / "prefix"]
        subprocess.run(install, check=True)
        shutil.rmtree(tmp_path / "first")
    argument = "harness REQUIRED" if how == "find_package" else f'"{bundle}" harness'
    (tmp_path / "CMakeLists.txt").write_text(f"""cmake_minimum_required(VERSION 3.18)
        project(theirs CXX)
        {how}({argument})
        add_executable(theirs "{bundle}/example.cc")
        target_link_libraries(theirs PRIVATE harness::harness)""")
    cmake(tmp_path, tmp_path / "build", f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}")
    assert b"scores" in subprocess.check_output([tmp_path / "build/theirs", bundle / "artifact"])


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (np.zeros((1, 3, 8, 8)), "float64 1x3x8x8"),
        (np.zeros((3, 8, 8), np.float32), "float32 3x8x8"),
        (np.zeros((1, 3, 8, 8), ">f4"), "little-endian"),
        (b"PK\3\4", ".npz"),
        (b"\x93NUMPY\1\0\xff\xff{'descr': '<f4', 'shape': (1, 3, 8, 8)", "length"),
        (b"0.5, 0.25, 0.125", "no .npy"),
    ],
)
def test_a_bad_input_file_is_explained(bundle, run, saved, cause, tmp_path):
    file = tmp_path / "x.npy"
    file.write_bytes(saved) if isinstance(saved, bytes) else np.save(file, saved)
    flags = f"--input=x={file}", f"--output-dir={tmp_path / 'out'}"
    assert cause in run(bundle / "artifact", *flags, status=2)["error"]
    assert not (tmp_path / "out").exists()


def test_every_type_and_a_bad_index(run, tmp_path):
    model = save(
        """g (float16[3] h, uint8[3] u, bool b, int64[2] at) =>
            (float16[2] taken, int32[3] wide, bool flipped) {
        taken = Gather(h, at)  wide = Cast<to=6>(u)  flipped = Not(b) }""",
        tmp_path,
    )
    artifact = bundled(model, tmp_path)
    assert run(artifact, "--verify")["passed"]
    feeds = {"h": np.float16([1.5, -2, 3]), "u": np.uint8([0, 9, 255]), "b": np.array(True)}
    flags = [f"--input={name}={tmp_path / name}.npy" for name in (*feeds, "at")]
    for at, status in (([2, -2], 0), ([0, 3], 2)):
        for name, array in (feeds | {"at": np.int64(at)}).items():
            np.save(tmp_path / name, array)
        result = run(artifact, *flags, "--output-dir", tmp_path, status=status)
    assert "out of range" in result["error"]
    results = [np.load(tmp_path / f"{n}.npy") for n in range(3)]
    assert_close(results, expected(model, feeds | {"at": np.int64([2, -2])}), 0)


@pytest.mark.parametrize(
    ("precision", "spoil"),
    [
        ("fp32", lambda y: y + 0.01 * (np.arange(y.size) == 77).reshape(y.shape)),
        ("fp32", lambda y: y * np.nan),
        ("fp16", lambda y: y * 1.01),
    ],
)
def test_a_wrong_answer_fails_and_is_not_timed(run, small_model, precision, spoil, tmp_path):
    artifact = bundled(small_model, tmp_path, precision=precision)
    assert run(artifact, "--verify")["passed"]
    answer = np.load(file := artifact.parent / "sample" / "output-0.npy")
    np.save(file, spoil(answer).astype(answer.dtype))
    result = run(artifact, "--bench", status=1)
    assert [y["passed"] for y in result["outputs"]] == [False, True] and "median_ms" not in result


def test_a_bundle_with_ranges(bundle, run, tmp_path):
    model = save("g (float[n,3] x) => (float[n,3] y) { y = Softmax(x) }", tmp_path)
    artifact = bundled(model, tmp_path, dims={"n": (0, 5, 9)})
    ends = {"axis": 0, "name": "n", "minimum": 0, "optimum": 5, "maximum": 9}
    assert [(x["shape"], x["ranges"]) for x in run(artifact)["inputs"]] == [([-1, 3], [ends])]
    assert np.load(artifact.parent / "sample" / "input-0.npy").shape == (5, 3)
    assert run(artifact, "--verify")["passed"]
    assert b"y: 60 bytes" in subprocess.check_output([built(bundle) / "example", artifact], env={})
    flags = f"--input=x={tmp_path}/x.npy", "--output-dir", tmp_path
    for rows in (0, 1, 9):
        np.save(tmp_path / "x.npy", x := np.random.default_rng(0).random((rows, 3), np.float32))
        run(artifact, *flags)
        assert_close([np.load(tmp_path / "0.npy")], expected(model, {"x": x}))
    np.save(tmp_path / "x.npy", np.zeros((10, 3), np.float32))
    assert "'n' is 10" in run(artifact, *flags, status=2)["error"]


def test_tied_rows_may_come_in_any_order(run, tmp_path):
    model = save(
        """g (float[1,8] x, float[8,3] boxes) => (float[1,4] top, float[1,4,3] rows)
            <int64[1] k = {4}> { top, at = TopK(x, k)  rows = Gather(boxes, at) }""",
        tmp_path,
    )
    feeds = {"x": np.float32([[9, 7, 7, 5, 0, 1, 2, 3]])}
    feeds["boxes"] = np.arange(24, dtype=np.float32).reshape(8, 3)
    artifact = bundled(model, tmp_path, samples=[feeds])
    rows = np.load(file := artifact.parent / "sample" / "output-1.npy")
    for order, status in (([0, 2, 1, 3], 0), ([1, 0, 2, 3], 1)):
        np.save(file, rows[:, order].copy())
        run(artifact, "--verify", status=status)


@pytest.mark.parametrize("arch", ["sm_75", "orin-nano"])
def test_a_cuda_bundle(run, small_model, arch, tmp_path):
    if find_gpu() and arch != "sm_75":
        pytest.skip("this GPU may be older")
    artifact = bundled(small_model, tmp_path, "cuda", arch=arch, precision="fp16")
    flags = artifact, "--cuda-driver", cuda_driver()
    assert run(*flags, "--verify")["proof"] == ["run on a GPU" if find_gpu() else "emulated"]
    if not find_gpu():
        assert "no latency" in run(*flags, "--bench", status=3)["error"]
        assert "needs an NVIDIA GPU" in run(artifact, "--verify", status=3)["error"]


def test_sizes_that_depend_on_the_data(run, tmp_path):
    model = onnx.parser.parse_model(
        (ROOT / "tests/computed_sizes/durations_then_vocoder.onnxtxt").read_text()
    )
    assert run(bundled(save(model, tmp_path), tmp_path, "cpu"), "--verify")["passed"]


def test_without_tensorrt_the_build_says_what_is_missing(trt_artifact, run, tmp_path):
    folder = c_bundle(trt_artifact, tmp_path / "bundle")
    hidden = "-DCMAKE_FIND_ROOT_PATH=/none", "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"
    with pytest.raises(AssertionError, match="needs TensorRT with its headers"):
        cmake(folder, tmp_path / "build", *hidden)
    assert "TensorRT" in run(trt_artifact, "--cuda-driver", cuda_driver(), status=3)["error"]


@needs_cross_tools
@pytest.mark.slow
def test_an_aarch64_bundle_matches_under_qemu(run, small_model, tmp_path):
    artifact = bundled(small_model, tmp_path, host="aarch64")
    program = [*QEMU, built(artifact.parent) / "harness-run"]
    assert run(artifact, "--verify", program=program)["passed"]
    assert "built for aarch64" in run(artifact, status=2)["error"]


@needs_cross_tools
@pytest.mark.slow
def test_a_jetson_bundle_is_all_aarch64_and_needs_nothing_of_cuda_13(run, small_model, tmp_path):
    flags = "--precision=fp16", "--arch=orin-nano", "--host=aarch64", "--cuda-version=12"
    cli_json("compile", small_model, "--target=cuda", *flags, "-o", tmp_path / "built")
    folder = c_bundle(tmp_path / "built", tmp_path / "bundle")
    binaries = [*folder.rglob("*.so"), *built(folder).glob("*.so"), built(folder) / "harness-run"]
    assert {Path(file).read_bytes()[18] for file in binaries} == {183}  # ELF's number for it.
    assert not any("cud" in name for file in binaries for name in needed(file))
    (ptx,), (cubin,) = folder.rglob("*.ptx"), folder.rglob("*.cubin")
    assert re.search(r"^\.version 8\.\d\n\.target sm_87", ptx.read_text(), re.MULTILINE)
    assert cubin.read_bytes()[8] == 7  # The ELF ABI's version. CUDA 13 writes 8.
    program = [*QEMU, built(folder) / "harness-run"]
    assert "needs an NVIDIA GPU" in run(folder / "artifact", program=program, status=3)["error"]


@needs_cross_tools
def test_a_build_that_is_all_one_engine_crosses_too(small_model, tmp_path):
    report = harness.compile(small_model, "trt", tmp_path / "out", arch="agx-orin", host="aarch64")
    assert report.kernels is None and Path(report, "model.so").read_bytes()[18] == 183
