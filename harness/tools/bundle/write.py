"""Making a bundle."""

import platform
from collections.abc import Sequence
from pathlib import Path

from harness.artifact import bundle
from harness.artifact.store import Artifact
from harness.errors import InputError
from harness.runtime.feeds import ordered_inputs, specialisation_for
from harness.support.arrays import write_arrays
from harness.support.diagnostics import log
from harness.support.options import Feeds
from harness.support.staging import staged_folder
from harness.tools.bundle.libraries import install_runtime
from harness.tools.verify.limits import limits_to_arrays
from harness.tools.verify.reference import Reference
from harness.tools.verify.run import weaknesses
from harness.tools.verify.tolerance import Tolerance


def write_bundle(
    path: str, output: Path, python: str | None, samples: Sequence[Feeds], model: str | None
) -> int:
    """Returns its size in bytes. The sample is the first of `samples`, or a seeded one."""
    artifact = Artifact.open(path)
    if (machine := artifact.manifest.host["machine"]) != platform.machine():
        raise InputError(f"A bundle holds this machine's runtime, so make it on {machine}.")
    builds = artifact.specialisations
    build = builds[specialisation_for(builds, samples[0]) if samples else 0]
    reference = Reference.of(build, model)
    feeds = (reference.with_random_state(samples) or reference.samples())[0]
    ordered_inputs(build.manifest.inputs, feeds)
    (answers,), tolerance = reference.answers([feeds]), Tolerance.of(build.manifest)
    measured = reference.measure([feeds], [answers], tolerance)
    for warning in (*reference.warnings, *(warnings := weaknesses([answers], tolerance, measured))):
        log.warning(warning)
    with staged_folder(output, bundle.require_replaceable) as folder:
        install_runtime(folder, python, "harness.cli.bundled")
        artifact.copy_to(folder / bundle.ARTIFACT)
        write_arrays(folder / bundle.INPUTS, feeds)
        write_arrays(folder / bundle.OUTPUTS, answers)
        write_arrays(folder / bundle.LIMITS, limits_to_arrays(measured[0].limits or {}))
        ranked = {name: list(counts) for name, counts in reference.ranked.items()}
        facts = {"warnings": warnings, "causes": measured[0].causes}
        bundle.write_index(folder, ranked=ranked, steps=reference.steps, **facts)
        return sum((folder / name).stat().st_size for name in bundle.files_in(folder))
