"""Reading one version of a folder that another process may replace."""

import errno
import io
import os
import stat
import weakref
from contextlib import suppress
from pathlib import Path

from harness.errors import MachineError


class Snapshot:
    """Open files of one folder. They stay readable after the folder is replaced or deleted.

    A writer never changes a folder in place: it swaps in a new one and then deletes the old one.
    So the files that are opened relative to one folder descriptor belong together, and if the
    folder `is_current` afterwards, none had been deleted yet. This needs no lock or write access.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder
        self._folder = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        self._descriptors = {".": self._folder}
        self._close = weakref.finalize(self, _close_all, self._descriptors)
        self._close.atexit = False  # A program's own exit handlers may still read.

    def add(self, name: str) -> None:
        """Open a file. A missing one is left out."""
        if name in self._descriptors:
            return
        try:
            with suppress(FileNotFoundError, NotADirectoryError):
                if stat.S_ISREG(os.stat(name, dir_fd=self._folder).st_mode):
                    self._descriptors[name] = os.open(name, os.O_RDONLY, dir_fd=self._folder)
        except OSError as error:
            if error.errno == errno.EMFILE:
                raise MachineError(
                    f"Cannot open {self._path / name}: too many open files. Raise `ulimit -n`."
                ) from error
            raise

    def is_current(self) -> bool:
        """Whether the path still leads to this version of the folder."""
        try:
            return os.path.samestat(os.fstat(self._folder), self._path.stat())
        except OSError:
            return False

    def __contains__(self, name: str) -> bool:
        self._require_open()
        return name in self._descriptors

    def open(self, name: str) -> io.BufferedReader:
        """Unlike a duplicated descriptor, each file that this returns has its own position."""
        self._require_open()
        return Path(f"/proc/self/fd/{self._descriptors[name]}").open("rb")

    def close(self) -> None:
        self._close()

    def _require_open(self) -> None:
        if not self._close.alive:
            raise ValueError(f"The files of {self._path} are closed.")


def _close_all(descriptors: dict[str, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
