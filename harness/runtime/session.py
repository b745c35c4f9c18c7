"""What `harness.load` returns."""

import itertools
import threading
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, Self

from harness.artifact.store import Artifact
from harness.errors import InputError, explaining_out_of_memory
from harness.ops.dtypes import TensorSpec
from harness.ops.random_state import RANDOM_STATE, random_state
from harness.runtime.checks import Checker, require_guards
from harness.runtime.feeds import ordered_inputs, specialisation_for
from harness.runtime.tail import HostTail
from harness.support.options import require_choice


class Executor(Protocol):
    """It is called by one thread at a time, and its results belong to the caller."""

    def run(self, inputs: list[Any], wanted: list[int], on_device: bool) -> list[Any]: ...

    def close(self) -> None: ...


class Session:
    """A loaded artifact. Any number of threads may call it, and their calls run one at a time.

    It has an executor for each specialisation. `executor` is the one that ran last.
    """

    def __init__(self, artifact: Artifact, *executors: Executor) -> None:
        self.artifact, self.executor, self._executors = artifact, executors[0], executors
        self._builds = artifact.specialisations
        self._tails = [
            HostTail(build, getattr(own, "threads", None)) if build.manifest.tail else None
            for build, own in zip(self._builds, executors, strict=True)
        ]
        self._checkers = [Checker(build.manifest) for build in self._builds]
        self._positions = {spec.name: n for n, spec in enumerate(artifact.manifest.outputs)}
        self._calls = itertools.count() if RANDOM_STATE in artifact.manifest.inputs else None
        self._lock, self._is_open = threading.Lock(), True

    @property
    def shapes(self) -> list[dict[str, tuple[int, ...]]]:
        """The input shapes of each specialisation."""
        return [{s.name: s.shape for s in build.manifest.user_inputs} for build in self._builds]

    def get_inputs(self) -> list[TensorSpec]:
        """Those of the first specialisation, as are `get_outputs`."""
        return self.artifact.manifest.user_inputs

    def get_outputs(self) -> list[TensorSpec]:
        return list(self.artifact.manifest.outputs)

    def run(
        self,
        output_names: Iterable[str] | str | None,
        input_feed: Mapping[str, Any],
        *,
        on_device: bool = False,
    ) -> list[Any]:
        """The named outputs, or all of them, as numpy arrays.

        Inputs are numpy arrays or DLPack tensors. With `on_device`, a GPU session leaves the
        results on the GPU, as DLPack tensors.

        An index out of range, an integer divisor of zero, or inputs that leave a pinned branch
        raise InputError, and the session can be called again.
        """
        wanted = self._wanted(output_names)
        chosen = specialisation_for(self._builds, input_feed)
        manifest = self._builds[chosen].manifest
        if self._calls and isinstance(input_feed, Mapping):
            input_feed = {**random_state(next(self._calls)), **input_feed}
        inputs, guards = ordered_inputs(manifest.inputs, input_feed), manifest.guards
        if on_device and (manifest.tail or guards):
            raise InputError("This model ends on the host, so its results cannot stay on a GPU.")
        count = len(manifest.outputs)
        fetched = [*wanted, *range(count, count + len(guards))] if guards else wanted
        try:
            results = self._compute(chosen, inputs, fetched, on_device)
        except Exception:
            with explaining_out_of_memory():  # Entered only here, to keep good calls quick.
                raise
        if guards:
            require_guards(guards, results[len(wanted) :])
        return results[: len(wanted)]

    def _wanted(self, names: Iterable[str] | str | None) -> list[int]:
        wanted = []
        for name in () if names is None else [names] if isinstance(names, str) else names:
            if not isinstance(name, str):
                raise InputError(f"Give the outputs by their names, not as {type(name).__name__}.")
            require_choice("output", name, self._positions)
            wanted.append(self._positions[name])
        return wanted or list(range(len(self.artifact.manifest.outputs)))

    def _compute(
        self, chosen: int, inputs: list[Any], wanted: list[int], on_device: bool
    ) -> list[Any]:
        tail, checker = self._tails[chosen], self._checkers[chosen]
        fetched = (wanted if tail is None else tail.inputs) + checker.status
        with self._lock:
            if not self._is_open:
                raise InputError("This session is closed. Load the artifact again.")
            checker.require_host_inputs(inputs)
            self.executor = self._executors[chosen]
            results = self.executor.run(inputs, fetched, on_device)
            checker.require_device_inputs(inputs, self.executor)
        if checker.status:
            status = results.pop()
            if tail is not None and checker.waits_for_tail(status):
                tail(results)
            checker.require_status(status)
        if tail is None:
            return results
        results = tail(results)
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
