"""Compiling this package's own C++, once for each machine."""

import fcntl
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from harness.errors import MachineError
from harness.support.machine import cache_folder


def built_once(purpose: str, key: str, build: Callable[[Path], None]) -> Path:
    """The folder in the cache that `build` has filled."""
    cache = cache_folder(purpose)
    folder = cache / key
    if not folder.exists():
        with (cache / "lock").open("w") as lock, tempfile.TemporaryDirectory(dir=cache) as scratch:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Processes that start together share one build.
            if not folder.exists():
                (built := Path(scratch, "built")).mkdir()
                build(built)
                built.rename(folder)
    return folder


def as_one_unit(sources: Iterable[Path]) -> list[object]:
    """The compiler's arguments for one translation unit: parsing headers is most of the work."""
    included = (word for file in sources for word in ("-include", file))
    return [*included, "-x", "c++", os.devnull, "-x", "none"]


def run_compiler(what: str, *command: object) -> None:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        raise MachineError(f"Cannot compile {what}:\n{result.stderr[:4000]}")
