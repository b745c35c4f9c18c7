"""Writing a file or a folder whole, or not at all."""

import ctypes
import fcntl
import glob
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from harness.errors import InputError, MachineError


@contextmanager
def staged_folder(destination: Path, check: Callable[[Path], None]) -> Iterator[Path]:
    """Give an empty folder, which takes the place of `destination` if the block succeeds.

    `check` raises where the destination must not be replaced.
    """
    destination = Path(os.path.realpath(destination))
    with _explaining_write_errors(destination):
        if os.path.lexists(destination):
            if not destination.is_dir():
                raise InputError(f"{destination} exists and is not a folder. Choose another -o.")
            with _locked(destination.parent):
                check(destination)
        with _folder_beside(destination) as staging:
            yield staging
            for path in staging.rglob("*"):
                _flush(path)
            with _locked(destination.parent):
                check(destination)
                _swap_in(staging, destination)


@contextmanager
def staged_file(destination: Path) -> Iterator[Path]:
    """Give a path, whose file takes the place of `destination` if the block succeeds.

    A symbolic link, a device or a pipe stays what it is, and is written through.
    """
    with _explaining_write_errors(destination):
        if _is_stream(destination):
            with _staged_for_stream(destination) as staging:
                yield staging
            return
        target = Path(os.path.realpath(destination))
        target.parent.mkdir(parents=True, exist_ok=True)
        staging = _sibling(target)
        try:
            yield staging
            _replace(staging, target)
        finally:
            staging.unlink(missing_ok=True)


@contextmanager
def staged_beside(destination: Path) -> Iterator[Path]:
    """As `staged_file`, for a file that refers to others by name. They are moved before it.

    They go beside `destination` even if that is a link, since its readers look there.
    """
    with _explaining_write_errors(destination):
        if _is_stream(destination):
            with _staged_for_stream(destination) as staging:
                yield staging
            return
        with _folder_beside(destination) as folder:
            yield (main := folder / destination.name)
            with staged_file(destination) as staging:
                shutil.move(main, staging)  # A link may lead to another file system.
                for path in folder.iterdir():
                    _replace(path, destination.with_name(path.name))


def _is_stream(path: Path) -> bool:
    """A device, a pipe, or a descriptor such as /dev/stdout: a rename would not write to it."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return False
    while path.is_symlink():
        if path.parent.resolve().match("/proc/*/fd"):
            return True
        path = path.parent / path.readlink()
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


@contextmanager
def _staged_for_stream(destination: Path) -> Iterator[Path]:
    """The writer gets a file that it can seek in, and the stream gets nothing if it fails."""
    with tempfile.TemporaryDirectory(prefix="harness-") as folder:
        yield (staging := Path(folder, destination.name))
        others = [path.name for path in Path(folder).iterdir() if path != staging]
        if others and not destination.samefile(os.devnull):
            raise InputError(
                f"{destination} is a device or a pipe, and this output needs {others[0]} beside "
                "it. Write it to a file."
            )
        # Appending keeps what a shell's >> has to keep.
        mode = "ab" if destination.is_file() else "wb"
        with staging.open("rb") as content, destination.open(mode) as stream:
            shutil.copyfileobj(content, stream)


def _replace(staging: Path, target: Path) -> None:
    _flush(staging)
    with suppress(OSError):
        shutil.copymode(target, staging)  # A private file stays private.
    staging.replace(target)


@contextmanager
def no_swap_in_progress(folder: Path) -> Iterator[None]:
    """Where a file system cannot exchange folders, `folder` is missing between two renames."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(_locked(folder.parent))
        yield


@contextmanager
def _folder_beside(destination: Path) -> Iterator[Path]:
    """It lies in a locked holder. One that is not locked was left by a kill, and is cleared."""
    holder, parent = _sibling(destination), destination.parent
    parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with _locked(parent):
            for other in parent.glob(f".{glob.escape(destination.name)}.{'[0-9a-f]' * 12}.partial"):
                with suppress(OSError), _locked(other, wait=False) as is_abandoned:
                    if is_abandoned:
                        shutil.rmtree(other)
            stack.callback(shutil.rmtree, holder, ignore_errors=True)
            (folder := holder / "new").mkdir(parents=True)
            stack.enter_context(_locked(holder))
        yield folder


@contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Gives whether the lock was had: some network file systems have none."""
    descriptor, is_held = os.open(folder, os.O_RDONLY), False
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            is_held = True
        yield is_held
    finally:
        os.close(descriptor)


def _sibling(path: Path, suffix: str = "partial") -> Path:
    return path.parent / f".{path.name}.{uuid.uuid4().hex[:12]}.{suffix}"


@contextmanager
def _explaining_write_errors(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        bad_path = PermissionError | NotADirectoryError | IsADirectoryError | FileExistsError
        kind = InputError if isinstance(error, bad_path) else MachineError
        raise kind(f"Cannot write {destination}: {error.strerror or error}.") from error


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _swap_in(staging: Path, destination: Path) -> None:
    """Afterwards `staging` holds whatever `destination` held."""
    try:
        staging.rename(destination)
        return
    except OSError:
        if not destination.is_dir():
            raise
    current_folder, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    renameat2 = ctypes.CDLL(None).renameat2
    if renameat2(current_folder, bytes(staging), current_folder, bytes(destination), exchange) == 0:
        return
    # The file system cannot exchange (NFS): the old artifact stays whole, under another name.
    old = destination.rename(_sibling(destination, "old"))
    try:
        staging.rename(destination)
    except OSError:
        old.rename(destination)
        raise
    old.rename(staging)
