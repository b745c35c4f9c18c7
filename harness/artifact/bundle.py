"""The files of a bundle."""

import json
from pathlib import Path

from harness.errors import InputError

FORMAT, FORMAT_VERSION = "relax-harness-bundle", 1
INDEX, ARTIFACT, INPUTS, OUTPUTS = "bundle.json", "artifact", "inputs.npz", "outputs.npz"
LIMITS = "limits.npz"


def files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def write_index(folder: Path, **facts: object) -> None:
    index = {"format": FORMAT, "format_version": FORMAT_VERSION, **facts, "files": files_in(folder)}
    (folder / INDEX).write_text(json.dumps(index, indent=1) + "\n")


def require_replaceable(destination: Path) -> None:
    """Only nothing, an empty folder or an untouched bundle may be written over."""
    try:
        ours = {INDEX, *json.loads((destination / INDEX).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        ours = set()
    if not ours.issuperset(files_in(destination)):
        raise InputError(f"{destination} holds files that would be lost. Choose another -o.")
