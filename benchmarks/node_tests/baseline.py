"""The verdict that each case had on each route when the table was last written."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.node_tests.cases import Case
from benchmarks.node_tests.routes import RANKS, Outcome

_FILE = Path(__file__).with_name("baseline.csv")


def read_baseline() -> dict[str, dict[str, str]]:
    with _FILE.open() as file:
        return {row.pop("case"): row for row in csv.DictReader(file)}


def write_baseline(cases: Sequence[Case], results: Mapping[str, Sequence[Outcome]]) -> None:
    columns = ([found.verdict for found in column] for column in results.values())
    rows = sorted(zip((case.name for case in cases), *columns, strict=True))
    with _FILE.open("w") as file:
        csv.writer(file, lineterminator="\n").writerows([("case", *results), *rows])


def is_failure(found: Outcome, before: Mapping[str, str] | None, route: str) -> bool:
    """A case that a later onnx adds may be refused, but never wrong."""
    return RANKS[found.verdict] < RANKS[before[route] if before else "refused"]
