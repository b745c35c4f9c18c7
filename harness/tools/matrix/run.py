"""Running a whole matrix, and keeping each result as it comes."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from harness.errors import HarnessError, InputError
from harness.support.diagnostics import log
from harness.support.hashing import digest, sha256
from harness.support.options import read_definitions
from harness.support.outputs import require_separate
from harness.support.sources import download, locate, model_files
from harness.support.staging import staged_file
from harness.tools.matrix import limits
from harness.tools.matrix.cell import Job, run_cell
from harness.tools.matrix.cluster import run_on_ray
from harness.tools.matrix.results import FORMAT_VERSION, RESULTS, Cell, read_results, regressions
from harness.tools.matrix.spec import Matrix, Model, read_matrix

_BUILDER, _CELLS = "builder:", "cells"
_REPORTS = (RESULTS, "junit.xml", "results.md", "index.html")


def run_matrix(
    file: Path,
    folder: Path,
    jobs: int | None = None,
    baseline: Path | None = None,
    ray: str | None = None,
) -> dict[str, Any]:
    """Also writes what it returns to RESULTS."""
    if jobs is not None and jobs < 1:
        raise InputError("--jobs must be at least 1.")
    matrix, home = read_matrix(file), file.resolve().parent
    before = read_results(baseline) if baseline else []
    cells = [Cell(name, *parts) for name in matrix.models for parts in matrix.cells(name)]
    require_separate([file, *_local_inputs(matrix, home)], _outputs(matrix, cells, folder))
    _claim(folder)
    for environment in matrix.environments.values():
        if environment.python and "/" in environment.python:
            environment.python = str(home / environment.python)
    done, work = dict[str, Cell](), list[Job]()

    def keep(cell: Cell, text: str) -> None:
        done[cell.name] = _stored(_judged(cell, matrix.models[cell.model]), text, folder)
        log.info("%d of %d: %s: %s", len(done), len(cells), cell.name, done[cell.name].status)

    for name in matrix.models:
        own = [cell for cell in cells if cell.model == name]
        try:
            work += _jobs(own, matrix, home, folder)
        except HarnessError as error:
            for cell in own:
                keep(replace(cell, stage="fetch", error=str(error)), str(error))
    for outcome in run_on_ray(work, ray, jobs) if ray else _run_here(work, jobs or 1):
        keep(*outcome)
    cells = [done[cell.name] for cell in cells]
    found = regressions(cells, before)
    passed = not found and all(cell.status != "fail" for cell in cells)
    results = {"format_version": FORMAT_VERSION, "passed": passed, "regressions": found}
    results["cells"] = list(map(asdict, cells))
    _write(folder / RESULTS, json.dumps(results, indent=1) + "\n")
    return results


def _local_inputs(matrix: Matrix, home: Path) -> Iterator[Path]:
    for model in matrix.models.values():
        yield from model_files(home / model.source)
        if model.inputs:
            yield home / model.inputs


def _outputs(matrix: Matrix, cells: Sequence[Cell], folder: Path) -> set[Path]:
    sources = (model.source for model in matrix.models.values())
    built = (_built_model(source) for source in sources if source.startswith(_BUILDER))
    records = (_record(cell).with_suffix(kind) for cell in cells for kind in (".json", ".log"))
    return {folder / name for name in (*map(Path, _REPORTS), *built, *records)}


def _built_model(source: str) -> Path:
    return Path("models", f"{_plain(source.removeprefix(_BUILDER))}.onnx")


def _claim(folder: Path) -> None:
    """Its reports have common names, so they go only where a matrix has been, or nothing."""
    if not (folder / _CELLS).is_dir() and (clash := [n for n in _REPORTS if (folder / n).exists()]):
        raise InputError(f"{folder} holds {clash[0]}, which would be lost. Choose another -o.")
    _write(folder / _CELLS / ".keep", "")


def _run_here(jobs: Sequence[Job], count: int) -> Iterator[tuple[Cell, str]]:
    pool = ThreadPoolExecutor(count)
    try:
        for future in as_completed([pool.submit(run_cell, job) for job in jobs]):
            yield future.result()
    finally:
        limits.stopping.set()
        pool.shutdown(cancel_futures=True)
        limits.stopping.clear()


def _jobs(cells: Sequence[Cell], matrix: Matrix, home: Path, folder: Path) -> list[Job]:
    model = matrix.models[cells[0].model]
    path = _fetched(model, home, folder).absolute()
    files = list(filter(Path.is_file, model_files(path)))
    inputs = home / model.inputs if model.inputs else None
    define = read_definitions([home / name for name in model.define])
    try:
        hashes = [sha256(file) for file in (*files, inputs) if file]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if model.sha256 and hashes[0] != model.sha256.lower():
        raise InputError(f"{model.source} has the sha256 {hashes[0]}, and not {model.sha256}.")
    return [
        Job(cell, matrix, files, inputs, hashes, _earlier(cell, folder), define) for cell in cells
    ]


def _fetched(model: Model, home: Path, folder: Path) -> Path:
    if model.source.startswith(("http://", "https://")):
        return download(model.source, model.sha256)
    if not model.source.startswith(_BUILDER):
        return locate(model.source if model.source.startswith("hf://") else home / model.source)
    name = model.source.removeprefix(_BUILDER)
    roots = (
        root
        for root in (home, *home.parents, Path.cwd())
        if (root / "models/catalogue.py").exists()
    )
    if (root := next(roots, None)) is None:
        raise InputError(
            f"{model.source} needs the project's models/ folder, above the matrix file."
        )
    log.info("Building %s", name)
    path = (folder / _built_model(model.source)).resolve()
    command = [sys.executable, "-m", "models", "--", name, str(path)]
    if (result := subprocess.run(command, cwd=root, capture_output=True, text=True)).returncode:
        raise InputError(f"Cannot build {model.source}: {result.stderr[-1000:]}")
    return path


def _judged(cell: Cell, model: Model) -> Cell:
    parts, patterns = {cell.target, cell.precision, cell.environment}, model.expect_fail
    is_expected = (
        any(set(p.split("/")) <= parts for p in patterns)
        if isinstance(patterns, list)
        else patterns
    )
    if cell.status == "pass":
        return replace(cell, note="expected to fail, but passes" * is_expected)
    # A model that never arrived has not failed in the way that was expected.
    is_excused = is_expected and cell.stage in ("compile", "verify", "bench")
    return replace(cell, status="skip", note="fails as expected") if is_excused else cell


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", name)[:100]


def _record(cell: Cell) -> Path:
    return Path(_CELLS, f"{_plain(cell.name)}-{digest(cell.name)[:6]}.json")


def _earlier(cell: Cell, folder: Path) -> Cell | None:
    with suppress(OSError, ValueError, TypeError):
        return Cell(**json.loads((folder / _record(cell)).read_bytes()))
    return None


def _stored(cell: Cell, text: str, folder: Path) -> Cell:
    cell = replace(cell, log=str(_record(cell).with_suffix(".log")))
    if not cell.reused:
        _write(folder / str(cell.log), text)
        _write(folder / _record(cell), json.dumps(asdict(cell)))
    return cell


def _write(path: Path, text: str) -> None:
    with staged_file(path) as staging:
        staging.write_text(text, encoding="utf-8")
