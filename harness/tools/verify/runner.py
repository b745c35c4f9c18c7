"""Anything that computes a model's outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from harness.runtime.model import Model
from harness.runtime.session import Session
from harness.support.options import Feeds


@dataclass(frozen=True)
class Runner:
    """`run` goes from host arrays to host arrays. `gpu_milliseconds` repeats the last run.

    `capture_obstacle` says why a runner on a GPU has no CUDA graph.
    """

    name: str
    run: Callable[[Feeds], list[np.ndarray]]
    gpu_milliseconds: Callable[[], float] | None = None
    capture_obstacle: str | None = None

    @classmethod
    def of(cls, name: str, session: Session) -> "Runner":
        run, model = partial(session.run, None), session.executor
        if isinstance(model, Model) and model.on_gpu:
            return cls(name, run, model.gpu_milliseconds, model.capture_obstacle)
        return cls(name, run)

    @property
    def warnings(self) -> list[str]:
        """What makes its times unlike the others'."""
        if self.capture_obstacle is None:
            return []
        return [f"{self.name} is timed without a CUDA graph: {self.capture_obstacle}"]
