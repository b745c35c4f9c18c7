"""python -m benchmarks.batch SINGLE BATCHED: a CPU artifact at batch n, over n calls at batch 1.

They take turns, so each ratio is of two stretches of about the same length, side by side.
"""

import time
from pathlib import Path

import numpy as np
import typer

import harness


def main(single: Path, batched: Path, threads: int = 1, rounds: int = 31) -> None:
    sessions = [harness.load(artifact, threads=threads) for artifact in (single, batched)]
    random, specs = np.random.default_rng(0), sessions[1].get_inputs()
    batch = {spec.name: random.random(spec.shape).astype(spec.dtype) for spec in specs}
    count = specs[0].shape[0]
    # The same images both ways, so that neither finds its input in the cache.
    feeds = [{name: x[n : n + 1] for name, x in batch.items()} for n in range(count)], [batch]
    ratios = []
    for _ in range(rounds + 1):
        seconds = []
        for session, calls in zip(sessions, feeds, strict=True):
            start = time.perf_counter()
            for feed in calls:
                session.run(None, feed)
            seconds.append(time.perf_counter() - start)
        ratios.append(count * seconds[1] / seconds[0])
    low, median, high = np.percentile(ratios[1:], [25, 50, 75])
    print(f"Batch {count} takes {median:.2f} times batch 1 (quartiles {low:.2f} and {high:.2f}).")


if __name__ == "__main__":
    typer.run(main)
