"""A load gets one whole version, whenever another process replaces the artifact."""

import itertools
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import harness
from harness.artifact.store import Artifact, require_replaceable
from harness.support import staging
from harness.support.snapshot import Snapshot
from harness.support.staging import staged_folder
from harness.tools.sessions import open_session
from models.network import Network
from tests.support import expected, save

FEEDS = {"x": np.random.default_rng(0).standard_normal((4, 64), np.float32)}


def build_versions(folder, target):
    """Two builds that differ in their code and their weights, with their results."""
    found = []
    for n, activation in enumerate(("Relu", "Tanh")):
        net = Network()
        weights = np.random.default_rng(n).standard_normal((64, 64), np.float32)
        y = net.op(activation, net.op("MatMul", net.input("x", FEEDS["x"]), weights))
        path = save(net.model({"y": y}), folder, f"{n}.onnx")
        built = harness.compile(path, target, folder / str(n)).artifact
        found.append((built, expected(path, FEEDS)[0]))
    return found


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return build_versions(tmp_path_factory.mktemp("versions"), "cpu")


def install(built, destination):
    with staged_folder(destination, require_replaceable) as folder:
        shutil.copytree(built, folder, dirs_exist_ok=True)


def version_of(session, versions):
    with session:
        (y,) = session.run(None, FEEDS)
    (found,) = (n for n, (_, wanted) in enumerate(versions) if np.allclose(y, wanted, atol=1e-3))
    return found


def test_a_rebuild_before_any_file_access_of_a_load(versions, tmp_path, monkeypatch):
    def rebuilding_first(method):
        def call(*arguments):
            if next(accesses) == moment:
                install(versions[1][0], tmp_path / "out")
            return method(*arguments)

        return call

    for name in ("add", "open", "is_current"):
        monkeypatch.setattr(Snapshot, name, rebuilding_first(getattr(Snapshot, name)))
    loaded = []
    for moment in itertools.count():
        install(versions[0][0], tmp_path / "out")
        accesses = itertools.count()
        loaded.append(version_of(harness.load(tmp_path / "out"), versions))
        if next(accesses) <= moment:
            break
    # An early rebuild gives the new version, and a late one the old.
    assert loaded == sorted(loaded, reverse=True) and loaded.count(0) > 2 and loaded.count(1) > 2
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


def test_an_emulated_load_keeps_the_version_that_it_opened(tmp_path):
    versions = build_versions(tmp_path, "trt")
    opened = Artifact.open(versions[0][0])
    install(versions[1][0], opened.folder)
    assert version_of(open_session(opened, emulate=True), versions) == 0


def test_a_load_waits_where_a_swap_takes_two_renames(versions, tmp_path):
    """As on NFS. The writer holds the parent's lock, and for a moment there is no folder."""
    new, out = Path(shutil.copytree(versions[1][0], tmp_path / "new")), tmp_path / "out"
    loaded = []
    reader = threading.Thread(target=lambda: loaded.append(harness.load(out)))
    with staging._locked(tmp_path):
        reader.start()
        reader.join(0.2)
        new.rename(out)
    reader.join()
    assert version_of(*loaded, versions) == 1


def test_a_load_writes_nothing_there_and_keeps_no_file_open(versions):
    def state():
        paths = folder.parent, folder, *folder.iterdir()
        return [(path, path.stat().st_ctime_ns) for path in paths]

    folder = Path(versions[0][0])
    before, session = state(), harness.load(folder)
    links = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    assert not any(link.startswith(str(folder)) for link in links)
    assert state() == before and version_of(session, versions) == 0
