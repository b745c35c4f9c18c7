"""Checking a runner against the original model, and saying what that proves."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.artifact import Artifact
from harness.evaluate.compare import Comparison, compare
from harness.evaluate.reference import Reference
from harness.evaluate.results import Verification
from harness.evaluate.runner import Runner
from harness.evaluate.tolerance import Tolerance
from harness.journal import log
from harness.options import Feeds
from harness.runtime.feeds import specialisation_for

_NUDGES = 3


def verify(
    runner: Runner, reference: Reference, tolerance: Tolerance, samples: Sequence[Feeds] = ()
) -> Verification:
    """With no samples, on two seeded ones."""
    samples = list(samples) or reference.samples()
    oracle, worst, answers = reference.runner(), dict[str, Comparison](), []
    for index, feeds in enumerate(samples):
        log.info("Checking %s on sample %d of %d", runner.name, index + 1, len(samples))
        actual = dict(zip(reference.outputs, runner.run(feeds), strict=True))
        answers.append(dict(zip(reference.outputs, oracle.run(feeds), strict=True)))
        for result in compare(actual, answers[-1], tolerance, reference.ranked, reference.steps):
            worst[result.name] = max(worst.get(result.name, result), result, key=_badness)
    if len(answers) == 1:
        moved = oracle.run(_disturbed(samples[0], reference))
        answers.append(dict(zip(reference.outputs, moved, strict=True)))
    warnings = [*reference.warnings, *_weaknesses(answers, tolerance)]
    results = list(worst.values())
    if unsteady := [r.name for r in results if not r.passed and r.name in reference.steps]:
        warnings += _own_noise(reference, tolerance, samples, answers, unsteady)
    return Verification(all(result.passed for result in results), len(samples), results, warnings)


def verify_artifact(
    runner: Runner,
    artifact: Artifact,
    model: str | None,
    tolerance: Tolerance,
    samples: Sequence[Feeds] = (),
) -> Verification:
    """Each specialisation on seeded samples; or those that `samples` reach, on them."""
    builds, reference, parts = artifact.specialisations, Reference.of(artifact, model), []
    for index, build in enumerate(builds):
        own = [feeds for feeds in samples if specialisation_for(builds, feeds) == index]
        if own or not samples:
            parts.append(
                verify(runner, replace(reference, inputs=build.manifest.inputs), tolerance, own)
            )
    warnings = list(dict.fromkeys(warning for part in parts for warning in part.warnings))
    if len(parts) < len(builds):
        warnings.append(f"--inputs reach {len(parts)} of the {len(builds)} specialisations.")
    worst = [max(same, key=_badness) for same in zip(*(p.outputs for p in parts), strict=True)]
    return Verification(
        all(p.passed for p in parts), sum(p.samples for p in parts), worst, warnings
    )


def _own_noise(
    reference: Reference,
    tolerance: Tolerance,
    samples: Sequence[Feeds],
    answers: Sequence[Feeds],
    names: Sequence[str],
) -> list[str]:
    """A deep quantised model can turn one rounding into many steps. This changes no verdict."""
    random, results = np.random.default_rng(0), []
    for runner in (reference.nudged(random) for _ in range(_NUDGES)):
        for feeds, answer in zip(samples, answers, strict=False):
            moved = dict(zip(reference.outputs, runner.run(feeds), strict=True))
            results += compare(moved, answer, tolerance, reference.ranked, reference.steps)
    errors = {n: [r.max_error for r in results if r.name == n and not r.passed] for n in names}
    return [
        f"ONNX Runtime fails this check against itself: '{name}' moves by {max(found):.3g} when "
        "the weights and inputs change in their last bit. An error of that size may be the "
        "model's own rounding. Judge it with --atol, or by your task's accuracy."
        for name, found in errors.items()
        if found
    ]


def _badness(result: Comparison) -> tuple[bool, float]:
    return not result.passed, result.tolerance_used


def _disturbed(feeds: Feeds, reference: Reference) -> Feeds:
    """Other valid inputs: integers may mean anything, so they are only moved."""
    seeded = reference.samples()[-1]
    return {
        name: seeded[name] if array.dtype.kind == "f" else np.roll(array, 1)
        for name, array in feeds.items()
    }


def _weaknesses(answers: Sequence[Feeds], tolerance: Tolerance) -> list[str]:
    warnings = []
    for result in compare(answers[0], answers[-1], tolerance):
        arrays = [answer[result.name] for answer in answers]
        if result.passed:
            warnings.append(
                f"The reference for '{result.name}' does not move with the input, so a match "
                "proves little. Give real inputs with --inputs."
            )
        if not all(np.isfinite(array).all() for array in arrays):
            warnings.append(f"The reference for '{result.name}' holds NaN or infinity.")
    return warnings
