"""Files from wheels for another machine or another Python, which pip downloads once."""

import importlib.metadata
import importlib.util
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from harness.errors import MachineError
from harness.support.compiling import built_once
from harness.support.diagnostics import log
from harness.support.machine import installed_version

THIS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# The wheels' own tools and compiler are large, and never needed.
_LEFT_OUT = re.compile(r"libtvm_compiler|^tvm/3rdparty/")


def site_with(
    name: str, version: str, machine: str | None = None, python: str | None = None
) -> Path:
    """A folder that holds that release's files, as site-packages does."""
    machine, python = machine or platform.machine(), python or THIS_PYTHON
    if (installed_version(name), machine, python) == (version, platform.machine(), THIS_PYTHON):
        return Path(str(importlib.metadata.distribution(name).locate_file("")))

    def download(folder: Path) -> None:
        log.info("Downloading %s %s for %s", name, version, machine)
        tags = "manylinux2010", "manylinux2014", "manylinux_2_27", "manylinux_2_28"
        flags = ["--no-deps", "--only-binary=:all:", f"--python-version={python}"]
        flags += [f"--platform={tag}_{machine}" for tag in tags]
        with tempfile.TemporaryDirectory(dir=folder.parent) as downloads:
            command = [*_pip(), "download", *flags, "--dest", downloads, f"{name}=={version}"]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                reason = result.stderr.strip().rpartition("\n")[2]
                raise MachineError(f"Cannot get {name} for {machine} and Python {python}: {reason}")
            with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as wheel:
                wheel.extractall(folder, [n for n in wheel.namelist() if not _LEFT_OUT.search(n)])

    return built_once("wheels", f"{name}-{version}-{machine}-{python}", download)


def _pip() -> list[str]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    if found := shutil.which("pip"):
        return [found]
    raise MachineError("Files for another machine are fetched by pip. Run: python -m ensurepip")
