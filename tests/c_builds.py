"""Builds of C bundles. All bundles for one machine have the same code, so tests share a build."""

import hashlib
import os
import shutil
import subprocess

import pytest

from harness.emulator.host_build import stand_in_driver
from harness.support.compiling import built_once
from harness.support.machine import find_gpu
from tests.support import ROOT, cli_json

QEMU = shutil.which("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu"
needs_cross_tools = pytest.mark.skipif(
    not (QEMU[0] and shutil.which("aarch64-linux-gnu-g++")),
    reason="needs g++-aarch64-linux-gnu and qemu-user",
)
_PROGRAMS = ROOT / "tests" / "runtime" / "c_programs.cc"


def c_bundle(artifact, folder, *flags):
    cli_json("bundle", artifact, "--lang", "c", "-o", folder, *flags)
    return folder


def cmake(source, build, *settings):
    for arguments in (["-S", source, "-B", build, *settings], ["--build", build, "-j2"]):
        result = subprocess.run(["cmake", *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def built(bundle, sanitizer=""):
    """The folder with libharness.so, harness-run, example and, if it runs here, c_programs."""
    key = hashlib.sha256(_PROGRAMS.read_bytes() + sanitizer.encode())
    for file in sorted(bundle.rglob("*")):
        if file.suffix in (".cc", ".h", ".cmake", ".txt"):
            key.update(file.read_bytes())
    flags = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-g", "-O1"] * bool(sanitizer)

    def build(folder):
        settings = [f"-DCMAKE_CXX_FLAGS={' '.join(flags)}", "-DCMAKE_BUILD_TYPE=None"]
        cmake(bundle, folder, *settings * bool(flags))
        if os.uname().machine in (bundle / "cmake" / "bundle.cmake").read_text():
            linking = f"-L{folder}", "-lharness", "-Wl,-rpath,$ORIGIN", "-pthread", "-ldl"
            command = "g++", "-std=c++17", "-O1", *flags, f"-I{bundle}", _PROGRAMS, *linking
            subprocess.run([*command, "-o", folder / "c_programs"], check=True)

    return built_once("c-builds", key.hexdigest()[:16], build)


def cuda_driver():
    return "libcuda.so.1" if find_gpu() else str(stand_in_driver())
