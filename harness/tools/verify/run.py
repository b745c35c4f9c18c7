"""Checking a runner against the original model, and saying what that proves."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.artifact.store import Artifact
from harness.errors import InputError
from harness.ops.checks import BadValueError
from harness.runtime.feeds import specialisation_for
from harness.support.diagnostics import log
from harness.support.options import Feeds
from harness.tools.verify.compare import Comparison, compare
from harness.tools.verify.limits import MUCH_NOISE, SHARE_OF_FLOOR
from harness.tools.verify.noise import Measurement
from harness.tools.verify.reference import Reference
from harness.tools.verify.results import Verification
from harness.tools.verify.runner import Runner
from harness.tools.verify.tolerance import Tolerance

SAME_DRAWS = (
    "The model is random. ONNX Runtime ran it with our generator in place of its own, so that both "
    "drew the same numbers. The match covers what is done with them, and not their distribution."
)


def verify(
    runner: Runner, reference: Reference, tolerance: Tolerance, samples: Sequence[Feeds] = ()
) -> Verification:
    """With no samples, on two seeded ones."""
    is_seeded, results = not samples, []
    samples = reference.with_random_state(samples) or reference.samples()
    for index, feeds in enumerate(samples):
        log.info("Checking %s on sample %d of %d", runner.name, index + 1, len(samples))
        try:
            results.append(dict(zip(reference.outputs, runner.run(feeds), strict=True)))
        except BadValueError as error:
            if not is_seeded:
                raise
            raise InputError(
                f"The seeded samples do not suit node '{error.node}'. Give real ones with --inputs."
            ) from error
    answers = reference.answers(samples, None if samples[1:] else _disturbed(samples[0], reference))
    facts = tolerance, reference.ranked, reference.steps

    def compared(measured: Sequence[Measurement]) -> list[list[Comparison]]:
        triples = zip(results, answers, measured, strict=False)
        return [compare(got, wanted, *facts, own.limits) for got, wanted, own in triples]

    measured = [Measurement(None) for _ in samples]
    found = compared(measured)
    if tolerance.is_default and not all(map(passes_whatever_the_noise, found)):
        measured = reference.measure(samples, answers[: len(samples)], tolerance)
        found = compared(measured)
    warnings = [*reference.warnings, *weaknesses(answers, tolerance, measured)]
    warnings += [SAME_DRAWS] * reference.is_random
    for comparisons, own in zip(found, measured, strict=True):
        if not all(result.passed for result in comparisons):
            warnings += own.causes
    worst = [max(same, key=_badness) for same in zip(*found, strict=True)]
    passed = all(result.passed for result in worst)
    return Verification(passed, len(samples), worst, list(dict.fromkeys(warnings)))


def passes_whatever_the_noise(comparisons: Sequence[Comparison]) -> bool:
    """For comparisons with no measured limits. Most FP32 builds do, which spares measuring."""
    return all(c.passed and c.tolerance_used <= SHARE_OF_FLOOR for c in comparisons)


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


def _badness(result: Comparison) -> tuple[bool, float]:
    return not result.passed, result.tolerance_used


def _disturbed(feeds: Feeds, reference: Reference) -> Feeds:
    """Other inputs: integers may mean anything, so they are only moved."""
    seeded = reference.drawn(1)
    return {
        name: seeded.get(name, array) if array.dtype.kind == "f" else np.roll(array, 1)
        for name, array in feeds.items()
    }


def weaknesses(
    answers: Sequence[Feeds], tolerance: Tolerance, measured: Sequence[Measurement]
) -> list[str]:
    """Why a match would prove little."""
    warnings = []
    for result in compare(answers[-1], answers[0], tolerance, limits=measured[0].limits):
        name = result.name
        noise = max(float(m.limits[name].noise or 0) if m.limits else 0 for m in measured)
        if noise > MUCH_NOISE:
            warnings.append(
                f"Measured against itself, the reference for '{name}' moves by {noise:.0%} of its "
                "values under rounding alone. Only a larger fault can show, so a match proves "
                "little. Judge the build by your task's accuracy too."
            )
        elif result.passed and answers[1:]:
            warnings.append(
                f"The reference for '{name}' does not move with the input, so a match "
                "proves little. Give real inputs with --inputs."
            )
        if not all(np.isfinite(answer[name]).all() for answer in answers):
            warnings.append(f"The reference for '{name}' holds NaN or infinity.")
    return warnings
