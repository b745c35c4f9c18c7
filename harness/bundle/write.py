"""Making a bundle."""

import platform
import shutil
from collections.abc import Sequence
from pathlib import Path

from harness.arrays import write_arrays
from harness.artifact import BUILD_RECORD, MANIFEST, Artifact
from harness.bundle import contents
from harness.bundle.libraries import install_runtime
from harness.errors import InputError
from harness.evaluate.reference import Reference
from harness.options import Feeds
from harness.runtime.feeds import ordered_inputs, specialisation_for
from harness.staging import staged_folder


def write_bundle(
    path: str, output: Path, python: str | None, samples: Sequence[Feeds], model: str | None
) -> int:
    """Returns its size in bytes. The sample is the first of `samples`, or a seeded one."""
    artifact = Artifact.open(path)
    if (machine := artifact.manifest.host["machine"]) != platform.machine():
        raise InputError(f"A bundle holds this machine's runtime, so make it on {machine}.")
    manifest, builds = artifact.manifest, artifact.specialisations
    build = builds[specialisation_for(builds, samples[0]) if samples else 0]
    reference = Reference.of(build, model)
    feeds = samples[0] if samples else reference.samples()[0]
    ordered_inputs(build.manifest.inputs, feeds)
    answers = dict(zip(reference.outputs, reference.runner().run(feeds), strict=True))
    with staged_folder(output, contents.require_replaceable) as folder:
        install_runtime(folder, python, "harness.bundle.main")
        for name in (MANIFEST, BUILD_RECORD, *manifest.needed_files(), *manifest.engines):
            if (artifact.folder / name).exists():
                (folder / contents.ARTIFACT / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(artifact.folder / name, folder / contents.ARTIFACT / name)
        write_arrays(folder / contents.INPUTS, feeds)
        write_arrays(folder / contents.OUTPUTS, answers)
        ranked = {name: list(counts) for name, counts in reference.ranked.items()}
        contents.write_index(folder, ranked=ranked, steps=reference.steps)
        return sum((folder / name).stat().st_size for name in contents.files_in(folder))
