"""The results of a matrix, as they are stored and compared."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.support.options import TARGETS

RESULTS, FORMAT_VERSION = "results.json", 1
# A slowdown must pass each of these: a share, this many times the noise, and milliseconds.
_LEAST_SHARE, _NOISES, _LEAST_MILLISECONDS = 0.1, 3, 0.05


@dataclass
class Cell:
    """`status` is `skip` for a failure that was expected. `stage`, `error` and `command` are of a
    failure. `ratio` is to ONNX Runtime on the CPU, and `noise` the spread of the timing's rounds.
    `key` stands for all that the result depends on."""

    model: str
    target: str
    precision: str
    environment: str
    status: str = "fail"
    stage: str | None = None
    error: str | None = None
    command: str | None = None
    log: str | None = None
    emulated: bool = False
    proof: list[str] = field(default_factory=list)
    regions: int | None = None
    findings: list[str] = field(default_factory=list)
    compile_seconds: float | None = None
    latency_ms: float | None = None
    ratio: float | None = None
    noise: float | None = None
    stock: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    key: str | None = None
    reused: bool = False
    note: str = ""

    @property
    def name(self) -> str:
        return "/".join((self.model, self.target, self.precision, self.environment))


def read_results(folder: Path) -> list[Cell]:
    try:
        data = json.loads((folder / RESULTS).read_bytes())
        if data["format_version"] > FORMAT_VERSION:
            raise ValueError("they are from a newer release")
        return [Cell(**cell) for cell in data["cells"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the results in {folder}: {error}") from error


def regressions(cells: list[Cell], baseline: list[Cell]) -> list[dict[str, Any]]:
    before = {cell.name: cell for cell in baseline}
    return [
        {"cell": cell.name, "kind": kind, "message": message}
        for cell in cells
        if cell.name in before
        for kind, message in _changes(before[cell.name], cell)
    ]


def _changes(old: Cell, new: Cell) -> list[tuple[str, str]]:
    found = []
    if old.status == "pass" and new.status == "fail":
        found.append(("new_failure", f"it passed, and now fails in {new.stage}"))
    if old.regions is not None and (new.regions or 0) > old.regions:
        found.append(("more_regions", f"{old.regions} regions became {new.regions}"))
    if old.latency_ms and new.latency_ms and new.latency_ms - old.latency_ms > _LEAST_MILLISECONDS:
        limit = 1 + max(_LEAST_SHARE, _NOISES * math.hypot(old.noise or 0, new.noise or 0))
        # Where the peer slowed as much, it is the machine that did.
        against_peer = (
            new.ratio / old.ratio
            if old.ratio and new.ratio and not TARGETS[new.target].on_gpu
            else math.inf
        )
        if min(new.latency_ms / old.latency_ms, against_peer) > limit:
            found.append(("slowdown", f"{old.latency_ms:.3g} ms became {new.latency_ms:.3g} ms"))
    return found
