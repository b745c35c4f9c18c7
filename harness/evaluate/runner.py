"""Anything that computes a model's outputs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from harness.options import Feeds
from harness.runtime.replay import Replay
from harness.runtime.session import Session


@dataclass(frozen=True)
class Runner:
    """`run` goes from host arrays to host arrays. `gpu_milliseconds` repeats the last run."""

    name: str
    run: Callable[[Feeds], list[np.ndarray]]
    gpu_milliseconds: Callable[[], float] | None = None

    @classmethod
    def of(cls, name: str, session: Session) -> "Runner":
        executor = session.executor
        timer = executor.gpu_milliseconds if isinstance(executor, Replay) else None
        return cls(name, lambda feeds: session.run(None, feeds), timer)
