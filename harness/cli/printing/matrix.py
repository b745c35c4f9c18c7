"""A matrix's results for the terminal, and as Markdown, JUnit XML and HTML."""

import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from harness.cli.printing.html import write_page
from harness.cli.printing.text import printable, say, table
from harness.support.staging import staged_file

Results = dict[str, Any]
_NAME = ("model", "target", "precision", "environment")


def _columns(cells: list[dict[str, Any]]) -> dict[str, list[str]]:
    """Without those that would say nothing."""
    columns: dict[str, list[str]] = {}
    for cell in cells:
        outcome = f"fail in {cell['stage']}" if cell["status"] == "fail" else cell["status"]
        row = {key: cell[key] for key in _NAME} | {
            "result": outcome + " (emulated)" * (cell["emulated"] and outcome == "pass"),
            "regions": cell["regions"],
            "ms": cell["latency_ms"] and f"{cell['latency_ms']:.3g}",
            "over ORT CPU": cell["ratio"] and f"{cell['ratio']:.2f}x",
            "notes": ", ".join(filter(None, (cell["note"], *cell["findings"]))),
            "stock TVM": cell["stock"] and cell["stock"][:80],
        }
        for key, value in row.items():
            columns.setdefault(key, []).append("" if value is None else str(value))
    return {
        key: column
        for key, column in columns.items()
        if not set(column) <= {"", "default"} or key == "model"
    }


def _troubles(results: Results) -> list[str]:
    failed = (cell for cell in results["cells"] if cell["status"] == "fail")
    return [
        *(f"{_name(cell)}: {cell['error']}" for cell in failed),
        *(f"{item['cell']}: {item['message']}" for item in results["regressions"]),
    ]


def _name(cell: dict[str, Any]) -> str:
    return "/".join(cell[key] for key in _NAME)


def summary(results: Results, folder: Path) -> None:
    columns = _columns(results["cells"])
    table(list(columns), zip(*columns.values(), strict=True))
    for cell in (cell for cell in results["cells"] if cell["status"] == "fail"):
        say(f"\n{_name(cell)} fails in {cell['stage']}: {cell['error']}")
        say(f"  Log: {folder / cell['log']}")
        if cell["command"]:
            say(f"  To reproduce it: {cell['command']}")
    for item in results["regressions"]:
        say(f"Regression: {item['cell']}: {item['message']}")
    reused = sum(cell["reused"] for cell in results["cells"])
    verdict = "Passed" if results["passed"] else "Failed"
    say(f"\n{verdict}, with {reused} unchanged cells reused. See {folder / 'index.html'}")


def write_reports(results: Results, folder: Path) -> None:
    columns, troubles = _columns(results["cells"]), _troubles(results)
    rows = list(zip(*columns.values(), strict=True))
    write_page(
        "matrix.html", folder / "index.html", results=results, header=list(columns), rows=rows
    )
    lines = [f"| {' | '.join(map(_markdown, row))} |" for row in (columns, *rows)]
    lines[1:1] = ["|---" * len(columns) + "|"]
    with staged_file(folder / "results.md") as staging:
        staging.write_text(
            "\n".join([*lines, "", *(f"- {_markdown(t)}" for t in troubles)]), encoding="utf-8"
        )
    with staged_file(folder / "junit.xml") as staging:
        ElementTree.ElementTree(_junit(results)).write(staging, "utf-8", xml_declaration=True)


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_<>\[\]|&])", r"\\\1", " ".join(printable(text).split()))


def _junit(results: Results) -> ElementTree.Element:
    suite = ElementTree.Element(
        "testsuite", name="harness matrix", tests=str(len(results["cells"]))
    )
    for cell in results["cells"]:
        names = {"classname": printable(cell["model"]), "name": printable(_name(cell))}
        case = ElementTree.SubElement(suite, "testcase", names)
        worse = [item["message"] for item in results["regressions"] if item["cell"] == _name(cell)]
        if cell["status"] == "skip":
            ElementTree.SubElement(case, "skipped", message=cell["note"])
        elif cell["status"] == "fail" or worse:
            message = printable(cell["error"] or "; ".join(worse))
            ElementTree.SubElement(case, "failure", message=message).text = printable(
                cell["command"] or ""
            )
    for key, tag in (("failures", "failure"), ("skipped", "skipped")):
        suite.set(key, str(len(suite.findall(f"*/{tag}"))))
    return suite
