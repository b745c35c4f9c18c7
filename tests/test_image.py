"""`make test-image`, as root: the cpu image, built with no Docker engine and no registry.

Its base image is played by Debian with this machine's Python 3.12 copied in.
"""

import json
import re
import shutil
import subprocess

import pytest

from tests.support import ROOT

DOCKERFILE = ROOT / "docker" / "cpu.Dockerfile"
# What the official Python image adds to Debian, for the standard library's extensions.
LIBRARIES = "ca-certificates,libexpat1,libffi8,libsqlite3-0,libssl3,netbase"


def output(*command):
    return subprocess.check_output(list(map(str, command)), text=True).strip()


@pytest.mark.image
def test_the_cpu_image_compiles_and_verifies_as_a_user(small_model, tmp_path):
    lacking = [tool for tool in ("buildah", "debootstrap", "python3.12") if not shutil.which(tool)]
    assert not lacking, f"Install {', '.join(lacking)}."
    storage = "--root", tmp_path / "root", "--runroot", tmp_path / "run", "--storage-driver", "vfs"

    def buildah(*arguments):
        return output("buildah", *storage, *arguments)

    wheels, pins = tmp_path / "wheels", ROOT / "docker" / "requirements-cpu.txt"
    output("python3.12", "-m", "pip", "download", "--no-deps", "-r", pins, "-d", wheels)
    base = buildah("from", "scratch")
    files = buildah("mount", base)
    output("debootstrap", "--variant=minbase", f"--include={LIBRARIES}", "bookworm", files)
    prefix = output("python3.12", "-c", "import sys; print(sys.base_prefix)")
    left_out = shutil.ignore_patterns("site-packages", "test", "__pycache__")
    shutil.copytree(prefix, f"{files}/usr/local", ignore=left_out, dirs_exist_ok=True)
    output("chroot", files, "ldconfig")
    variables = "PATH=/usr/local/bin:/usr/sbin:/usr/bin", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels"
    buildah("config", *(f"--env={variable}" for variable in variables), base)
    name = re.findall(r"^FROM (\S+)", DOCKERFILE.read_text(), re.MULTILINE)[0]
    buildah("commit", "--rm", base, f"docker.io/library/{name}")

    chroot = "--isolation", "chroot"
    mount = f"--volume={wheels}:/wheels:ro"
    buildah("bud", *chroot, "--pull-never", mount, "-f", DOCKERFILE, "-t", "harness-cpu", ROOT)
    container = buildah("from", "--pull-never", "harness-cpu")
    buildah("copy", container, small_model, "/work/model.onnx")

    def run(*command):
        return buildah("run", *chroot, container, "--", *command)

    assert run("id", "-u") == "1000"
    run("harness", "compile", "model.onnx", "--target", "cpu", "-o", "built")
    assert json.loads(run("harness", "verify", "built", "--json"))["passed"]
    buildah("rm", "--all")
    buildah("rmi", "--all")
