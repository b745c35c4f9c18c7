"""Checking, before any work, that a command's outputs replace nothing that it needs."""

import os
import re
import stat
from collections.abc import Hashable, Iterable
from contextlib import suppress
from pathlib import Path

from harness.errors import InputError

# The names that a build may use at the top of its artifact, and in the folder of --dump.
ARTIFACT_NAMES = re.compile(
    r"(manifest|build|kernels|tail)\.json|(constants|tail)\.npz|kernels\.(cu|cubin|ptx)"
    r"|model\.so|weights\.bin|regions|engines|shapes\d+"
)
DUMP_NAMES = re.compile(r"(shapes\d+/)?(\d+-\w+\.py|1-static\.onnx(\.data)?)")


def require_separate(
    inputs: Iterable[Path], files: Iterable[Path | None] = (), folder: Path | None = None
) -> None:
    """Raise if an output is one of the `inputs` or another output, under any name.

    `files` are the files to be written, and `folder` is a folder that is replaced whole.
    """
    needed = {_identity(path): path for path in inputs if os.access(path, os.F_OK)}
    written: dict[Hashable, Path] = {}
    for path in files:
        if path is None or _is_device_or_pipe(path):
            continue
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder. Name a file.")
        if (identity := _identity(path)) in needed:
            raise _needed(path, needed[identity])
        if identity in written:
            raise _clash(written[identity], path)
        written[identity] = path
    if folder is not None:
        for source in needed.values():
            if is_within(source, folder):
                raise _needed(folder, source)
        for path in written.values():
            if is_within(folder, path):
                raise _clash(path, folder)


def require_separate_build(
    inputs: Iterable[Path], artifact: Path | None, dump: Path | None, report: Path | None = None
) -> None:
    """As `require_separate`, for a build, whose files' names are not all known beforehand."""
    files = [report]
    if dump:
        if artifact and is_within(dump, artifact):
            raise InputError(f"--dump {dump} would be replaced with {artifact}. Put it elsewhere.")
        names = {"1-static.onnx"}
        if report and (own := _name_within(report, dump)):
            names.add(own)
        for pattern in ("*", "shapes*/*"):
            names |= {str(path.relative_to(dump)) for path in dump.glob(pattern)}
        files += [dump / name for name in sorted(names) if DUMP_NAMES.fullmatch(name)]
    require_separate(inputs, files, artifact)
    name = _name_within(report, artifact) if report and artifact else None
    if name and ARTIFACT_NAMES.fullmatch(name.partition("/")[0]):
        raise InputError(f"The output {report} would replace a part of {artifact}. Rename it.")


def _name_within(path: Path, folder: Path) -> str | None:
    return (
        os.path.relpath(*map(os.path.realpath, (path, folder))) if is_within(path, folder) else None
    )


def is_same(first: Path, second: Path) -> bool:
    """Through symbolic and hard links, and also for paths that do not exist yet."""
    return _identity(first) == _identity(second)


def is_within(path: Path, folder: Path) -> bool:
    """Whether `path` is the folder, or lies at any depth in it."""
    resolved = Path(os.path.realpath(path))
    return _identity(folder) in map(_identity, (resolved, *resolved.parents))


def is_standard_output(path: Path) -> bool:
    """Whether printing would mix text into that file. A terminal or /dev/null does not count."""
    try:
        status = path.stat()
        return os.path.samestat(status, os.fstat(1)) and not stat.S_ISCHR(status.st_mode)
    except OSError:
        return False


def _is_device_or_pipe(path: Path) -> bool:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return False
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


def _identity(path: Path) -> Hashable:
    resolved = Path(os.path.realpath(path))
    for candidate in (path, resolved):  # `missing/../file` exists only once it is resolved.
        with suppress(OSError):
            status = candidate.stat()
            return status.st_dev, status.st_ino
    return resolved


def _needed(output: Path, source: Path) -> InputError:
    return InputError(
        f"The output {output} would replace {source}, which this command or its artifact "
        "depends on. Choose another name."
    )


def _clash(first: Path, second: Path) -> InputError:
    return InputError(f"The outputs {first} and {second} would replace each other. Rename one.")
