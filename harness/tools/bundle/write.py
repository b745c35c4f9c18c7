"""Making a bundle."""

import platform
from collections.abc import Sequence
from pathlib import Path

from harness.artifact import bundle
from harness.artifact.store import Artifact
from harness.errors import InputError
from harness.support.arrays import write_arrays
from harness.support.options import Feeds, require_choice
from harness.support.staging import staged_folder
from harness.tools.bundle.c_project import require_native, write_project
from harness.tools.bundle.libraries import install_runtime
from harness.tools.bundle.sample import take_sample, write_for_c
from harness.tools.verify.limits import limits_to_arrays


def write_bundle(
    path: str,
    output: Path,
    python: str | None,
    samples: Sequence[Feeds],
    model: str | None,
    language: str = "python",
) -> int:
    """Returns its size in bytes."""
    require_choice("--lang", language, ("python", "c"))
    artifact = Artifact.open(path)
    machine = artifact.manifest.host["machine"]
    if language == "c":
        require_native(artifact, path)
        if python:
            raise InputError("--python applies to Python bundles only.")
    elif machine != platform.machine():
        raise InputError(
            f"A Python bundle holds this machine's runtime. Make it on {machine}, or use --lang c."
        )
    sample = take_sample(artifact, samples, model)
    with staged_folder(output, bundle.require_replaceable) as folder:
        artifact.copy_to(folder / bundle.ARTIFACT)
        if language == "c":
            has_engines = any(build.manifest.regions for build in artifact.specialisations)
            write_project(folder, machine, has_engines)
            write_for_c(sample, folder / "sample")
            bundle.write_index(folder, language=language)
        else:
            install_runtime(folder, python, "harness.cli.bundled")
            write_arrays(folder / bundle.INPUTS, sample.inputs)
            write_arrays(folder / bundle.OUTPUTS, sample.outputs)
            write_arrays(folder / bundle.LIMITS, limits_to_arrays(sample.limits))
            ranked = {name: list(counts) for name, counts in sample.ranked.items()}
            facts = {"warnings": sample.warnings, "causes": sample.causes}
            bundle.write_index(folder, ranked=ranked, steps=sample.steps, **facts)
        return sum((folder / name).stat().st_size for name in bundle.files_in(folder))
