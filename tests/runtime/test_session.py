import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import harness
from harness import InputError, MachineError
from harness.support.machine import find_gpu
from tests.support import assert_close, expected, random_feeds, save


@pytest.fixture(
    scope="module", params=["cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def session(request, cpu_artifact, mixed_artifact):
    artifact = cpu_artifact if request.param == "cpu" else mixed_artifact
    with harness.load(artifact, emulate=request.param == "emulated") as opened:
        yield opened


class Foreign:
    """A tensor of another library, known only through DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_outputs_by_name_and_inputs_in_any_form(session, small_model):
    feeds = random_feeds(session.get_inputs())
    scores, features = expected(small_model, feeds)
    for tensor in (feeds["x"], np.asfortranarray(feeds["x"]), Foreign(feeds["x"])):
        assert_close(session.run(["features", "scores"], {"x": tensor}), [features, scores])


def test_threads_get_their_own_results_and_keep_them(session, small_model):
    samples = [random_feeds(session.get_inputs(), seed) for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feeds: session.run(None, feeds), samples))
    for feeds, result in zip(samples, results, strict=True):
        assert_close(result, expected(small_model, feeds))


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {}, "missing: x"),
        (None, {"y": np.zeros(1)}, "Unknown input 'y'"),
        (None, {"x": np.zeros((1, 3, 8, 8))}, "is float64 1x3x8x8"),
        (None, {"x": np.zeros((2, 3, 8, 8), np.float32)}, "takes float32 1x3x8x8"),
        (None, {"x": "picture.png"}, "not a tensor"),
        (["score"], {}, "Unknown output 'score'"),
    ],
)
def test_wrong_calls_are_explained(session, names, feeds, message):
    with pytest.raises(InputError, match=message):
        session.run(names, feeds)


def test_a_session_leaves_its_caller_unpinned_and_refuses_work_once_closed(cpu_artifact):
    before = os.sched_getaffinity(0)
    with harness.load(cpu_artifact, threads=2) as session:
        feeds = random_feeds(session.get_inputs())
        session.run(None, feeds)
    assert os.sched_getaffinity(0) == before
    with pytest.raises(InputError, match="closed"):
        session.run(None, feeds)


def test_compiling_again_into_a_loaded_folder_gives_the_new_model(tmp_path):
    sessions = []
    for op in ("Neg", "Abs"):
        path = save(f"g (float[1] x) => (float[1] y) {{ y = {op}(x) }}", tmp_path)
        sessions.append(harness.load(harness.compile(path, "cpu", tmp_path / "out")))
    assert [s.run(None, {"x": np.ones(1, np.float32)})[0].item() for s in sessions] == [-1, 1]


@pytest.mark.skipif(find_gpu() is not None, reason="it would run")
def test_a_gpu_build_never_falls_back_to_the_cpu(trt_artifact):
    with pytest.raises(MachineError, match="--emulate"):
        harness.load(trt_artifact)


def test_large_results_belong_to_the_caller(tmp_path):
    text = """g (float[300,300] x) => (float[] y, float[] flat, float[] same) <int64[1] s = {-1}> {
        y = Add(x, x)  flat = Reshape(y, s)  same = Identity(x) }"""
    session = harness.load(harness.compile(save(text, tmp_path), "cpu", tmp_path / "out"))

    def run(value):
        return session.run(["y", "flat", "same", "y"], {"x": np.full((300, 300), value, "f4")})

    kept, corners = [run(n) for n in range(4)], [run(n)[0][:2, :2].T for n in range(4)]
    for n in range(8):
        y, *others = run(n)
        y[:] = -1
        assert [np.unique(other).tolist() for other in others] == [[2 * n], [n], [2 * n]]
    assert not y.flags.owndata and len({run(0)[0].ctypes.data for _ in range(8)}) == 1
    session.close()
    for n, (results, corner) in enumerate(zip(kept, corners, strict=True)):
        values = [np.unique(result).tolist() for result in (corner, *results)]
        assert values == [[2 * n], [2 * n], [2 * n], [n], [2 * n]]
