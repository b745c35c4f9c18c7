"""python -m patches: which of the defects that we patch around the installed TVM still has.

It needs only TVM, onnx and ONNX Runtime, so it runs under releases that harness refuses.
`--record` notes this release in each defect's file.
"""

import argparse
import importlib.metadata
import json
import multiprocessing
import os
import re
import runpy
import tempfile
import tomllib
from collections import defaultdict
from pathlib import Path
from typing import Any

import onnx

_FOLDER = Path(__file__).parent
_STOCK = _FOLDER.parent / "harness" / "backends" / "stock_tvm.py"
_PATIENCE_SECONDS = 120


def _tried(folder: Path, check: str) -> dict[str, Any]:
    """In a process of its own, since some defects crash it."""
    with tempfile.TemporaryDirectory() as scratch:
        model, result = Path(scratch, "model.onnx"), Path(scratch, "result.json")
        onnx.save(onnx.parser.parse_model((folder / "model.onnxtxt").read_text()), model)

        def work() -> None:
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            result.write_text(
                json.dumps(runpy.run_path(str(_STOCK))["verdict"](str(model), check, {}))
            )

        (process := multiprocessing.get_context("fork").Process(target=work)).start()
        process.join(_PATIENCE_SECONDS)
        process.kill()
        if result.exists():
            return dict(json.loads(result.read_text()))
    return {"status": "fails", "detail": "it crashes or hangs"}


def _record(file: Path, versions: set[str]) -> None:
    line = f"versions = {json.dumps(sorted(versions))}"
    file.write_text(re.sub(r"(?m)^versions = .*$", line, file.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Default: every defect.")
    parser.add_argument("--record", action="store_true")
    flags = parser.parse_args()
    importlib.import_module("tvm.relax.frontend.onnx")  # Once, for all the forks.
    release = ".".join(importlib.metadata.version("apache-tvm").split(".")[:2])
    needed: dict[str, bool] = defaultdict(bool)
    for file in sorted(_FOLDER.glob("*/defect.toml")):
        if flags.names and file.parent.name not in flags.names:
            continue
        defect = tomllib.loads(file.read_text())
        found = _tried(file.parent, defect["check"])
        state = {"works": "gone", "untested": "untested"}.get(found["status"], "present")
        print(f"{state:9}{file.parent.name}: {found['detail'][:100]}", flush=True)
        needed[defect["fixed_by"]] |= state != "gone"
        if flags.record and state != "untested":
            _record(
                file,
                set(defect["versions"]) - {release} | ({release} if state == "present" else set()),
            )
    spare = sorted(module for module, is_needed in needed.items() if not is_needed)
    print(f"Patches that TVM {release} no longer needs for these: {', '.join(spare) or 'none'}.")


if __name__ == "__main__":
    main()
