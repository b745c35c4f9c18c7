"""The pack's results file, which is whole JSON at every moment."""

import json
import time
from pathlib import Path
from typing import Any, Self

from harness.errors import InputError
from harness.support.staging import staged_file

Row = dict[str, Any]
_SECONDS_BETWEEN_SAVES = 1  # Kernels come by the thousand.


class Results:
    """It takes up what the file already holds. `pack` identifies the work."""

    def __init__(self, file: Path, pack: str, emulated: bool) -> None:
        self._file, self._saved_at = file, 0.0
        self.data: Row = {"pack": pack, "emulated": emulated, "models": [], "kernels": []}
        if file.is_file() and file.stat().st_size:
            try:
                self.data = json.loads(file.read_bytes())
                is_ours = (self.data["pack"], self.data["emulated"]) == (pack, emulated)
            except (ValueError, KeyError, TypeError):
                is_ours = False
            self._require(is_ours, "is not from this pack, run in this way")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.save()

    def save(self) -> None:
        with staged_file(self._file) as staging:
            staging.write_text(json.dumps(self.data) + "\n")
        self._saved_at = time.monotonic()

    def update(self, **facts: Any) -> None:
        self.data |= facts
        self.save()

    def set_machine(self, machine: Row) -> None:
        self._require(self.data.get("gpu", machine["gpu"]) == machine["gpu"], "is from another GPU")
        self.update(**{key: machine[key] for key in ("gpu", "arch", "cpu")})

    def model(self, name: str) -> Row | None:
        return next((model for model in self.data["models"] if model["name"] == name), None)

    def add_model(self, name: str, row: Row) -> None:
        empty: Row = {"timings": [], "ratios": [], "skipped": [], "warnings": [], "peers": {}}
        passed = {"harness": row["passed"]}
        self.data["models"].append({"name": name} | empty | row | {"passed": passed})
        self.save()

    def add_peer(self, name: str, peer: str, row: Row) -> None:
        """`peers` keeps each peer's own run, with our times beside its."""
        model = self.model(name)
        assert model is not None
        model["peers"][peer] = row
        if "failure" in row:
            model["skipped"].append({"name": peer, "reason": row["failure"]})
        else:
            model["passed"][peer] = row["passed"]
            model["timings"] += row["timings"][1:]
            model["ratios"] += row["ratios"]
            model["warnings"] += row["warnings"]
        self.save()

    def add_kernel(self, row: Row) -> None:
        self.data["kernels"].append(row)
        if not row["passed"] or time.monotonic() > self._saved_at + _SECONDS_BETWEEN_SAVES:
            self.save()

    def kernels_left(self, cases: list[Row]) -> list[str]:
        done = {row["name"] for row in self.data["kernels"]}
        return [v["name"] for case in cases for v in case["variants"] if v["name"] not in done]

    def count_cases_left(self, cases: list[Row]) -> int:
        left = set(self.kernels_left(cases))
        count = sum(any(v["name"] in left for v in case["variants"]) for case in cases)
        self.update(cases_not_run=count)
        return count

    def _require(self, holds: bool, fault: str) -> None:
        if not holds:
            raise InputError(f"{self._file} {fault}, and would be lost. Choose another -o.")
