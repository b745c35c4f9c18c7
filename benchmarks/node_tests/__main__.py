"""python -m benchmarks.node_tests: fails on a wrong answer, a crash, or a regression."""

import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import typer

from benchmarks.node_tests.baseline import is_failure, read_baseline, write_baseline
from benchmarks.node_tests.cases import load_cases
from benchmarks.node_tests.page import page
from benchmarks.node_tests.routes import ROUTES, Outcome, outcome
from harness.support.machine import allowed_cpus


def main(only: str = "", routes: str = ",".join(ROUTES), table: Path | None = None) -> None:
    """`--only` takes parts of names, with commas between.

    If nothing fails, `--table` writes docs/operators.md and the baseline.
    """
    if table and (only or routes != ",".join(ROUTES)):
        raise typer.BadParameter("--table needs every case and every route.")
    cases = [case for case in load_cases() if any(part in case.name for part in only.split(","))]
    results: dict[str, list[Outcome]] = {route: [] for route in routes.split(",")}
    baseline, failures, context = read_baseline(), 0, multiprocessing.get_context("spawn")
    for route, column in results.items():
        with ProcessPoolExecutor(len(allowed_cpus()), context) as pool:
            for case, found in zip(
                cases, pool.map(partial(outcome, route=route), cases), strict=True
            ):
                column.append(found)
                if is_failure(found, baseline.get(case.name), route):
                    failures, detail = failures + 1, " ".join(found.detail.split())[-300:]
                    print(f"{route} {found.verdict} {case.name}: {detail}", flush=True)
        print(f"{route}: {dict(Counter(found.verdict for found in column))}", flush=True)
    if failures:
        raise typer.Exit(1)
    if table:
        table.write_text(page(cases, results))
        write_baseline(cases, results)


if __name__ == "__main__":
    typer.run(main)
