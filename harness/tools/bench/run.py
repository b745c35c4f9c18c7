"""Verifying artifacts, and then timing them beside their peers."""

from collections.abc import Sequence
from dataclasses import replace

from harness.artifact.store import Artifact
from harness.errors import CheckError, InputError, MachineError
from harness.ops.random_state import RANDOM_STATE
from harness.runtime.feeds import specialisation_for
from harness.runtime.session import Session
from harness.support.machine import SWAP_ONNXRUNTIME, cpu_name, find_gpu, usable_threads
from harness.support.options import Feeds, format_shapes
from harness.tools.bench.kernel_times import time_kernels
from harness.tools.bench.peers import can_only_use_the_cpu, open_peers
from harness.tools.bench.results import Benchmark, Skipped, conclude
from harness.tools.bench.timing import time_runners
from harness.tools.sessions import open_session
from harness.tools.verify.reference import Reference
from harness.tools.verify.results import Verification
from harness.tools.verify.run import verify
from harness.tools.verify.runner import Runner
from harness.tools.verify.tolerance import Tolerance


def bench(
    paths: Sequence[str],
    threads: int | None = None,
    seconds: float = 3.0,
    samples: Sequence[Feeds] = (),
    model: str | None = None,
    per_kernel: bool = False,
) -> Benchmark:
    if not 0 < seconds < float("inf"):
        raise InputError("--duration must be a positive number of seconds.")
    gpu = find_gpu()
    result = Benchmark(cpu_name(), gpu.name if gpu else None, usable_threads(threads))
    artifacts = {path: _timed_part(path, samples, result) for path in paths}
    if len({_workload(artifact) for artifact in artifacts.values()}) > 1:
        raise InputError("These artifacts differ in their model or shapes. Bench them one by one.")
    if per_kernel and all(artifact.manifest.cpu is None for artifact in artifacts.values()):
        raise InputError("--per-kernel is for cpu builds. On a GPU, use Nsight Systems.")
    sessions, peers = _open_artifacts(artifacts, result), dict[str, Runner]()
    ours = [Runner.of(path, session) for path, session in sessions.items()]
    reference = Reference.of(artifacts[ours[0].name], model)
    given = samples[0] if samples else reference.samples()[0]
    feeds = {name: array for name, array in given.items() if name != RANDOM_STATE.name}

    def check(runner: Runner, artifact: Artifact) -> Verification:
        return verify(runner, reference, Tolerance.of(artifact.manifest), samples)

    for runner in ours:
        outcome = check(runner, artifacts[runner.name])
        if not outcome.passed:
            raise CheckError(f"{runner.name} is not timed, since it is wrong: {_fault(outcome)}.")
        result.warnings += outcome.warnings
    by_precision = {artifacts[r.name].manifest.precision: artifacts[r.name] for r in ours}
    for artifact in by_precision.values():
        # Peers draw their own random numbers, so their results cannot be compared.
        manifest = replace(artifact.manifest, inputs=artifact.manifest.user_inputs)
        for peer in open_peers(
            replace(reference, inputs=manifest.inputs), manifest, result.threads
        ):
            if isinstance(peer, Skipped):
                result.skipped.append(peer)
                continue
            try:
                is_checked = peer.name not in peers and not reference.is_random
                if is_checked and not (outcome := check(peer, artifact)).passed:
                    result.warnings.append(f"{peer.name} is out of tolerance: {_fault(outcome)}.")
                peers.setdefault(peer.name, peer)
            except Exception as error:  # Each library fails in its own way.
                result.skipped.append(Skipped(peer.name, str(error)))
    if gpu and can_only_use_the_cpu():
        result.warnings.append(f"ONNX Runtime can only use the CPU here. Run: {SWAP_ONNXRUNTIME}")

    def skip_peer(runner: Runner, error: Exception) -> None:
        if runner in ours:
            raise error
        result.skipped.append(Skipped(runner.name, f"it failed while being timed: {error}"))

    runners = [*ours, *peers.values()]
    result.warnings += [warning for runner in runners for warning in runner.warnings]
    result.timings = time_runners([(runner, feeds) for runner in runners], seconds, skip_peer)
    conclude(result, len(ours))
    for path, session in sessions.items():
        if per_kernel and session.artifact.manifest.cpu:
            result.per_kernel[path] = time_kernels(session, feeds, seconds)
    return result


def _timed_part(path: str, samples: Sequence[Feeds], result: Benchmark) -> Artifact:
    builds = Artifact.open(path).specialisations
    chosen = builds[specialisation_for(builds, samples[0]) if samples else 0]
    if builds[1:] and not samples:
        shapes = format_shapes({spec.name: spec.shape for spec in chosen.manifest.user_inputs})
        result.warnings.append(f"{path} is timed at {shapes}. --inputs chooses other shapes.")
    return chosen


def _workload(artifact: Artifact) -> tuple[object, ...]:
    manifest = artifact.manifest
    constants = manifest.files.get(manifest.constants or "")
    return manifest.model_sha256, constants, *manifest.inputs, *manifest.outputs


def _open_artifacts(artifacts: dict[str, Artifact], result: Benchmark) -> dict[str, Session]:
    sessions = {}
    for path, artifact in artifacts.items():
        if artifact.manifest.on_gpu and result.gpu is None:
            result.skipped.append(Skipped(path, "there is no GPU here, and emulation is not timed"))
        else:
            sessions[path] = open_session(artifact, threads=result.threads)
    if not sessions:
        raise MachineError(
            "There is no GPU here, and an emulated time is no latency. "
            "Use `verify --emulate` to check the numbers, or bench a --target cpu build."
        )
    return sessions


def _fault(outcome: Verification) -> str:
    return next(
        f"in '{output.name}', {output.note}" for output in outcome.outputs if not output.passed
    )
