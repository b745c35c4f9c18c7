import json
import shutil
from pathlib import Path

import pytest

import harness
from harness import InputError, MachineError
from harness.artifact.store import Artifact, require_replaceable
from harness.support.staging import staged_folder


@pytest.fixture
def copy(cpu_artifact, tmp_path):
    return Path(shutil.copytree(cpu_artifact, tmp_path / "copy"))


def edit_manifest(folder, **changes):
    file = folder / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_manifest_holds_the_interface_and_nothing_of_this_machine(mixed_artifact, small_model):
    text = Path(mixed_artifact, "manifest.json").read_text()
    manifest = json.loads(text)
    assert manifest["format_version"] == 2
    assert manifest["inputs"] == [{"name": "x", "dtype": "float32", "shape": [1, 3, 8, 8]}]
    assert {"model.so", "kernels.cubin", "regions/region1.onnx"} <= manifest["files"].keys()
    assert {"apache-tvm", "nvrtc", "tensorrt_rtx"} <= manifest["versions"].keys()
    assert str(small_model.parent) not in text
    assert Artifact.open(mixed_artifact).build_record["source"]["path"] == str(small_model)


def test_a_changed_library_is_never_loaded(copy):
    with (copy / "model.so").open("ab") as file:
        file.write(b"\0")
    with pytest.raises(InputError, match=r"model\.so does not match its hash"):
        harness.load(copy)


def test_a_newer_format_asks_for_an_upgrade(copy):
    edit_manifest(copy, format_version=99)
    with pytest.raises(InputError, match="pip install --upgrade"):
        harness.load(copy)


def test_missing_cpu_features_are_an_error_not_a_crash(copy):
    host = Artifact.open(copy).manifest.host
    edit_manifest(copy, host=host | {"features": ["avx1024"]})
    with pytest.raises(MachineError, match="avx1024"):
        harness.load(copy)


def test_a_failed_write_keeps_the_old_artifact(copy):
    with (
        pytest.raises(MachineError, match="No space"),
        staged_folder(copy, require_replaceable) as folder,
    ):
        (folder / "model.so").write_text("half")
        raise OSError(28, "No space left on device")
    assert Artifact.open(copy).manifest.target == "cpu"
    assert [path.name for path in copy.parent.iterdir()] == ["copy"]


def test_the_users_files_are_never_replaced(small_model, copy, tmp_path):
    (copy / "notes.txt").write_text("mine")
    for destination in (copy, tmp_path):
        with pytest.raises(InputError, match="another -o"):
            harness.compile(small_model, "cpu", destination)
    assert (copy / "notes.txt").read_text() == "mine"
