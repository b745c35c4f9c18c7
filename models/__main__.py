"""python -m models NAME OUT.onnx"""

from pathlib import Path

import typer

from harness.support.staging import staged_file
from models.catalogue import BUILDERS


def write_model(name: str, output: Path) -> None:
    """Write a seeded network as ONNX."""
    if name not in BUILDERS:
        raise typer.BadParameter(f"choose from {', '.join(BUILDERS)}", param_hint="NAME")
    with staged_file(output) as staging:
        staging.write_bytes(BUILDERS[name]().SerializeToString())


if __name__ == "__main__":
    typer.run(write_model)
