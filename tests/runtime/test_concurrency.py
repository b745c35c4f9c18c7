"""Calls at once, run_async, and the caller's own buffers."""

import os
import queue
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import psutil
import pytest

import harness
from harness import InputError
from harness.support.machine import allowed_cpus
from models.network import Network
from tests.support import assert_close, expected, random_feeds, save


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """16 MB of weights, and a call that takes some milliseconds."""
    net, folder = Network(), tmp_path_factory.mktemp("heavy")
    x = net.input("x", net.random.random((64, 1024), np.float32))
    for _ in range(4):
        x = net.op("MatMul", x, net.random.standard_normal((1024, 1024), np.float32) / 32)
    return harness.compile(save(net.model({"y": x}), folder), "cpu", folder / "out").artifact


@pytest.mark.parametrize("concurrency", [None, 1])
def test_a_call_does_not_wait_for_another_unless_told_to(cpu_artifact, concurrency):
    session = harness.load(cpu_artifact, concurrency=concurrency)
    feeds, started, may_end = random_feeds(session.get_inputs()), *(threading.Event() for _ in "ab")

    def hold(*_):
        started.set()
        return int(not may_end.wait(60))

    session.executor.call("instrument", hold)  # Only the first context has it.
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(session.run, None, feeds)
        started.wait(60)
        second = pool.submit(session.run, None, feeds)
        wait([second], 0.3 if concurrency else 30)
        has_overtaken = second.done()
        may_end.set()
    assert has_overtaken == (concurrency is None)
    assert_close(first.result(), second.result(), 0)


def test_sessions_share_their_weights_and_their_threads(heavy):
    def used():
        return psutil.Process().memory_info().rss, len(list(Path("/proc/self/task").iterdir()))

    sessions, sizes = [], []
    for _ in range(4):
        sessions.append(harness.load(heavy))
        sessions[-1].run(None, random_feeds(sessions[0].get_inputs()))
        sizes.append(used())
    assert sizes[-1][0] - sizes[0][0] < 12e6 and sizes[-1][1] - sizes[0][1] < len(allowed_cpus())


def test_weights_that_are_overwritten_in_place_are_an_error(heavy, tmp_path):
    session = harness.load(copy := shutil.copytree(heavy, tmp_path / "copy"))
    (copy / "weights.bin").write_bytes(b"short")
    with pytest.raises(InputError, match="overwritten in place"):
        session.run(None, random_feeds(session.get_inputs()))


def test_a_fork_while_other_threads_are_in_run(heavy):
    session, is_over = harness.load(heavy), threading.Event()
    feeds = random_feeds(session.get_inputs())
    wanted = session.run(None, feeds)

    def keep_calling():
        while not is_over.is_set():
            assert_close(session.run(None, feeds), wanted, 0)

    with ThreadPoolExecutor(3) as pool:
        callers, statuses = [pool.submit(keep_calling) for _ in range(3)], []
        for _ in range(5):
            if (child := os.fork()) == 0:
                try:
                    signal.alarm(30)
                    assert_close(session.run(None, feeds), wanted, 0)
                    session.close()
                    os._exit(0)
                finally:
                    os._exit(1)
            statuses.append(os.waitpid(child, 0)[1])
        is_over.set()
    assert statuses == [0] * 5 and not any(caller.exception() for caller in callers)


def test_run_async(cpu_artifact, small_model):
    done = queue.Queue()
    with harness.load(cpu_artifact) as session:
        samples = [random_feeds(session.get_inputs(), seed) for seed in range(12)]
        for feeds in samples:
            session.run_async(["features"], feeds, lambda *given: done.put(given), feeds)
        with pytest.raises(InputError, match="x"):
            session.run_async(None, {}, print, None)
    for _ in samples:  # Closing has waited for them.
        results, feeds, error = done.get_nowait()
        assert_close(results, expected(small_model, feeds)[1:])
        assert error == ""
    with pytest.raises(InputError, match="closed"):
        session.run_async(None, feeds, print, None)


def test_run_async_reports_a_bad_value_to_its_callback(tmp_path):
    model = save("g (float[3] x, int64[1] at) => (float[1] y) { y = Gather(x, at) }", tmp_path)
    done, feeds = queue.Queue(), {"x": np.zeros(3, np.float32), "at": np.int64([3])}
    with harness.load(harness.compile(model, "cpu", tmp_path / "out")) as session:
        session.run_async(None, feeds, lambda *given: done.put(given), 7)
        results, data, error = done.get(timeout=30)
    assert (results, data) == ([], 7) and "out of range" in error


def test_results_go_into_the_callers_buffers(cpu_artifact, small_model):
    session = harness.load(cpu_artifact)
    feeds, own = random_feeds(session.get_inputs()), np.empty((1, 8, 8, 8), np.float32)
    results = session.run(None, feeds, out={"features": own})
    assert results[1] is own
    assert_close(results, expected(small_model, feeds))
    read_only = np.broadcast_to(own, own.shape)
    for unusable in (own[0], own.astype(np.float64), own.transpose(0, 1, 3, 2), read_only, [1.0]):
        with pytest.raises(InputError, match="features"):
            session.run(None, feeds, out={"features": unusable})
    with pytest.raises(InputError, match="no stream"):
        session.run(None, feeds, stream=5)
