"""Copying our runtime, and TVM's, into a folder that stands in for their installation."""

import importlib.metadata
import importlib.util
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from harness.errors import InputError
from harness.runtime.building import python_library
from harness.support.machine import PINNED, installed_version, package_folder
from harness.support.wheels import THIS_PYTHON, site_with

_FFI = "apache-tvm-ffi"
_NOT_FOR_RUNNING = shutil.ignore_patterns(
    "__pycache__", "lib", "importer", "transforms", "cpu", "cuda", "offload", "c"
)
_FFI_FOR_BUILDING = re.compile(r"tvm_ffi/(3rdparty|include|src|share)/|__pycache__|^\.\.")


def install_runtime(folder: Path, python: str | None, main: str) -> None:
    """Afterwards `python FOLDER` calls `main(FOLDER)` in the module `main`."""
    python = python or THIS_PYTHON
    if not re.fullmatch(r"3\.\d+", python) or int(python[2:]) < 11:
        raise InputError(f"--python takes 3.11 or later, written like 3.12, not '{python}'.")
    library = folder / "lib"
    shutil.copytree(package_folder("harness"), library / "harness", ignore=_NOT_FOR_RUNNING)
    (native := library / "harness" / "runtime" / "lib").mkdir()
    shutil.copy(python_library(), native)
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
        re.compile(r"^(?!.*(libtvm_runtime\.so|dist-info/(METADATA|licenses)))"),
    )
    (library / "tvm" / "__init__.py").touch()
    if python == THIS_PYTHON:
        _copy_distribution(_FFI, library, _FFI_FOR_BUILDING)
    else:
        # tvm-ffi's extension is built for one version of Python.
        site = site_with(_FFI, PINNED[_FFI], python=python)
        names = [file.relative_to(site) for file in site.rglob("*") if file.is_file()]
        _copy(site, names, library, _FFI_FOR_BUILDING)


def _copy_distribution(name: str, library: Path, left_out: re.Pattern[str]) -> None:
    found = importlib.metadata.distribution(name)
    _copy(Path(str(found.locate_file(""))), map(Path, found.files or ()), library, left_out)


def _copy(site: Path, names: Iterable[Path], library: Path, left_out: re.Pattern[str]) -> None:
    for name in names:
        if not left_out.search(str(name)):
            (library / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(site / name, library / name)
