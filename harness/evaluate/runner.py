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
        def timer() -> float:
            assert isinstance(session.executor, Replay)
            return session.executor.gpu_milliseconds()

        is_on_gpu = isinstance(session.executor, Replay)
        return cls(name, lambda feeds: session.run(None, feeds), timer if is_on_gpu else None)
