"""What `harness.load` returns."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self

from harness.artifact import GUARD_PREFIX, Artifact, TensorSpec
from harness.errors import InputError
from harness.options import require_choice
from harness.runtime.feeds import ordered_inputs, specialisation_for
from harness.runtime.tail import HostTail


class Executor(Protocol):
    """It is called by one thread at a time, and its results belong to the caller."""

    def run(self, inputs: list[Any], wanted: list[int], on_device: bool) -> list[Any]: ...

    def close(self) -> None: ...


class Session:
    """A loaded artifact. Any number of threads may call it; they take turns.

    It has an executor for each specialisation. `executor` is the one that ran last.
    """

    def __init__(self, artifact: Artifact, *executors: Executor) -> None:
        self.artifact, self.executor, self._executors = artifact, executors[0], executors
        self._builds = artifact.specialisations
        self._tails = [
            HostTail(build, getattr(own, "threads", None)) if build.manifest.tail else None
            for build, own in zip(self._builds, executors, strict=True)
        ]
        self._positions = {spec.name: n for n, spec in enumerate(artifact.manifest.outputs)}
        self._lock, self._is_open = threading.Lock(), True

    @property
    def shapes(self) -> list[dict[str, tuple[int, ...]]]:
        """The input shapes of each specialisation."""
        return [{s.name: s.shape for s in build.manifest.inputs} for build in self._builds]

    def get_inputs(self) -> list[TensorSpec]:
        """Those of the first specialisation, as are `get_outputs`."""
        return list(self.artifact.manifest.inputs)

    def get_outputs(self) -> list[TensorSpec]:
        return list(self.artifact.manifest.outputs)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        on_device: bool = False,
    ) -> list[Any]:
        """The named outputs, or all of them, as numpy arrays.

        Inputs are numpy arrays or DLPack tensors. With `on_device`, a GPU session leaves the
        results on the GPU, as DLPack tensors.
        """
        for name in output_names or ():
            require_choice("output", name, self._positions)
        wanted = [self._positions[name] for name in output_names or ()]
        count = len(self.artifact.manifest.outputs)
        wanted = wanted or list(range(count))
        chosen = specialisation_for(self._builds, input_feed)
        manifest = self._builds[chosen].manifest
        inputs, guards = ordered_inputs(manifest.inputs, input_feed), manifest.guards
        if on_device and (manifest.tail or guards):
            raise InputError("This model ends on the host, so its results cannot stay on a GPU.")
        checked = [*wanted, *range(count, count + len(guards))]
        results = self._compute(chosen, inputs, checked, on_device)
        for guard, holds in zip(guards, results[len(wanted) :], strict=True):
            if not holds.all():
                node = guard.name.removeprefix(GUARD_PREFIX)
                raise InputError(
                    f"These inputs do not take the branch that '{node}' is pinned to. "
                    "Compile without that --pin-if."
                )
        return results[: len(wanted)]

    def _compute(
        self, chosen: int, inputs: list[Any], wanted: list[int], on_device: bool
    ) -> list[Any]:
        tail = self._tails[chosen]
        with self._lock:
            if not self._is_open:
                raise InputError("This session is closed. Load the artifact again.")
            self.executor = self._executors[chosen]
            if tail is None:
                return self.executor.run(inputs, wanted, on_device)
            handed = self.executor.run(inputs, tail.inputs, False)
        results = tail(handed)
        return [results[index] for index in wanted]

    def close(self) -> None:
        """Free its memory and threads now, rather than when it is collected."""
        with self._lock:
            if self._is_open:
                self._is_open = False
                for executor in self._executors:
                    executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
