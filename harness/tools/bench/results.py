"""What timing finds. Nothing here needs ONNX, so a bundle can use it."""

from dataclasses import dataclass, field

from harness.tools.bench.timing import NOISY_VARIATION, Timing


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str


@dataclass(frozen=True)
class Ratio:
    """Of latencies: below 1, the artifact is the faster. `gpu_ratio` leaves transfers out."""

    artifact: str
    peer: str
    ratio: float
    gpu_ratio: float | None


@dataclass(frozen=True)
class KernelTime:
    """Over all its uses in a call. With Winograd's method, `share_of_peak` can pass 1."""

    name: str
    milliseconds: float
    share_of_time: float
    share_of_peak: float
    nodes: list[str]


@dataclass(frozen=True)
class KernelTimes:
    peak_gflops: float
    kernels: list[KernelTime]


@dataclass
class Benchmark:
    cpu: str
    gpu: str | None
    threads: int
    timings: list[Timing] = field(default_factory=list)
    ratios: list[Ratio] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    per_kernel: dict[str, KernelTimes] = field(default_factory=dict)


def conclude(result: Benchmark, artifact_count: int) -> None:
    """Add the ratios, and warnings of noise. The artifacts' timings come first."""
    for ours in result.timings[:artifact_count]:
        for peer in result.timings[artifact_count:]:
            on_gpu = ours.gpu.over(peer.gpu) if ours.gpu and peer.gpu else None
            whole = ours.latency.over(peer.latency)
            result.ratios.append(Ratio(ours.name, peer.name, whole, on_gpu))
    for timing in result.timings:
        if (variation := (timing.gpu or timing.latency).variation) > NOISY_VARIATION:
            result.warnings.append(
                f"The times of {timing.name} vary by {variation:.1%}. Quiet the machine, or fix "
                "its clocks, before you trust small differences."
            )
    result.warnings = list(dict.fromkeys(result.warnings))
