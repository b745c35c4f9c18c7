"""Tiles that won when timed on a GPU, kept as data by architecture and shape."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from harness.backends.cuda.gpus import Gpu
from harness.backends.cuda.problem import Problem, Tile
from harness.backends.cuda.tiles import is_usable, ranked_tiles
from harness.errors import InputError
from harness.support.staging import staged_file

SHIPPED = Path(__file__).parent / "tuned"
_FORMAT_VERSION = 1


def read_records(file: Path) -> dict[str, Tile]:
    if not file.exists():
        return {}
    try:
        data = json.loads(file.read_bytes())
        if data["format_version"] > _FORMAT_VERSION:
            raise ValueError("it is from a newer release")
        return {key: Tile(*numbers) for key, numbers in data["tiles"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot read the tuning records {file}: {error}") from error


def keep_records(folder: Path, arch: str, gpu: str, winners: Mapping[str, Tile]) -> Path:
    """Records of other shapes stay."""
    file = folder / f"{arch}.json"
    tiles = {
        key: tile.numbers for key, tile in sorted((read_records(file) | dict(winners)).items())
    }
    with staged_file(file) as staging:
        data = {"format_version": _FORMAT_VERSION, "gpu": gpu, "tiles": tiles}
        # A line for each record, so that a change of one is a diff of one.
        text = json.dumps(data, indent=1).replace("\n   ", " ").replace("\n  ]", " ]")
        staging.write_text(text + "\n")
    return file


class TileChooser:
    """The user's record, else the shipped one, else the cost model's first choice."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._records = gpu, dict[str, Tile]()
        own = os.environ.get("HARNESS_TUNING")
        if own and not Path(own).is_dir():
            raise InputError(f"HARNESS_TUNING names {own}, which is no folder.")
        for folder in (SHIPPED, Path(own or SHIPPED)):
            self._records |= read_records(folder / f"sm_{gpu.capability}.json")

    def __call__(self, problem: Problem) -> Tile:
        tile = self._records.get(problem.key)
        if tile is not None and not is_usable(problem, tile, self._gpu):
            raise InputError(f"The tuning record for {problem.key} names no tile of this release.")
        return tile or ranked_tiles(problem, self._gpu)[0]
