"""Copying our runtime, and TVM's, into a folder that stands in for their installation."""

import importlib.metadata
import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from harness.errors import InputError, MachineError
from harness.support.diagnostics import log
from harness.support.machine import PINNED, installed_version, package_folder

_THIS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_FFI = "apache-tvm-ffi"
_NOT_FOR_RUNNING = shutil.ignore_patterns(
    "__pycache__", "importer", "transforms", "cpu", "cuda", "offload"
)
_FFI_FOR_BUILDING = re.compile(r"tvm_ffi/(3rdparty|include|src|share)/|__pycache__|^\.\.")


def install_runtime(folder: Path, python: str | None, main: str) -> None:
    """Afterwards `python FOLDER` calls `main(FOLDER)` in the module `main`."""
    python = python or _THIS_PYTHON
    if not re.fullmatch(r"3\.\d+", python) or int(python[2:]) < 11:
        raise InputError(f"--python takes 3.11 or later, written like 3.12, not '{python}'.")
    library = folder / "lib"
    shutil.copytree(package_folder("harness"), library / "harness", ignore=_NOT_FOR_RUNNING)
    shutil.copyfile(Path(__file__).with_name("launcher.py"), folder / "__main__.py")
    (library / "PYTHON").write_text(python)
    (library / "MAIN").write_text(main)
    for name in filter(
        installed_version, ("cuda-pathfinder", "threadpoolctl", "typing-extensions")
    ):
        _copy_distribution(name, library, re.compile("__pycache__"))
    _copy_distribution(
        "apache-tvm",
        library,
        re.compile(r"^(?!.*(libtvm_runtime(_cuda)?\.so|dist-info/(METADATA|licenses)))"),
    )
    (library / "tvm" / "__init__.py").touch()
    if python == _THIS_PYTHON:
        _copy_distribution(_FFI, library, _FFI_FOR_BUILDING)
    else:
        _download_ffi(python, library)


def _copy_distribution(name: str, library: Path, left_out: re.Pattern[str]) -> None:
    for file in importlib.metadata.files(name) or ():
        if not left_out.search(str(file)):
            (library / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(str(file.locate()), library / file)


def _download_ffi(python: str, library: Path) -> None:
    """tvm-ffi's extension is built for one version of Python."""
    log.info("Downloading tvm-ffi for Python %s", python)
    has_pip = importlib.util.find_spec("pip") is not None
    pip = [sys.executable, "-m", "pip"] if has_pip else [shutil.which("pip") or ""]
    if not pip[0]:
        raise MachineError("--python needs pip. Run: python -m ensurepip")
    with tempfile.TemporaryDirectory() as downloads:
        flags = [
            "--no-deps",
            "--only-binary=:all:",
            "--python-version",
            python,
            "--dest",
            downloads,
        ]
        command = [*pip, "download", *flags, f"{_FFI}=={PINNED[_FFI]}"]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            reason = result.stderr.strip().rpartition("\n")[2]
            raise MachineError(f"Cannot get {_FFI} for Python {python}: {reason}")
        with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as wheel:
            wheel.extractall(
                library, [n for n in wheel.namelist() if not _FFI_FOR_BUILDING.search(n)]
            )
