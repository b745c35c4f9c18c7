"""What `harness.load` returns."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol, Self

import numpy as np

from harness.artifact.store import Artifact
from harness.errors import InputError
from harness.ops.dtypes import TensorSpec
from harness.ops.random_state import RANDOM_STATE
from harness.runtime.feeds import ordered_inputs, output_buffers, specialisation_for
from harness.runtime.model import native_errors
from harness.runtime.tail import HostTail
from harness.support.diagnostics import log
from harness.support.options import require_choice

Names = Iterable[str] | str | None


class Executor(Protocol):
    """A `Model`, in this process or in the emulator's. `run_all` is its quick path, or None."""

    threads: int
    concurrency: int
    run_all: Any

    def run(
        self,
        inputs: Sequence[Any],
        wanted: Sequence[int],
        into: Sequence[Any] | None = None,
        on_device: bool = False,
        stream: Any = None,
    ) -> list[Any]: ...

    def close(self) -> None: ...


class Session:
    """A loaded artifact. Any number of threads may call it, and `load` says how many at once."""

    def __init__(self, artifact: Artifact, executor: Executor) -> None:
        self.artifact, self.executor = artifact, executor
        self._builds = artifact.specialisations
        self._tails = [
            HostTail(build, executor.threads) if build.manifest.ends_in_python else None
            for build in self._builds
        ]
        self._positions = {spec.name: n for n, spec in enumerate(artifact.manifest.outputs)}
        self._input_names = [spec.name for spec in artifact.manifest.user_inputs]
        self._run_all = None if any(self._tails) else executor.run_all
        self._pools: dict[int, ThreadPoolExecutor] = {}  # By process: a fork copies no thread.
        self._in_pool, self._is_open = threading.local(), True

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
        output_names: Names,
        input_feed: Mapping[str, Any],
        *,
        on_device: bool = False,
        out: Mapping[str, Any] | None = None,
        stream: Any = None,
    ) -> list[Any]:
        """The named outputs, or all of them, as numpy arrays.

        Inputs are numpy arrays or DLPack tensors. With `on_device`, a GPU session leaves the
        results on the GPU, as DLPack tensors. The outputs that `out` names are written into those
        tensors, which are returned in their places.

        A GPU session puts its work on `stream`, if there is one. Where all tensors are on the GPU
        and no value needs checking, it then returns without waiting.

        An index out of range, an integer divisor of zero, or inputs that leave a pinned branch
        raise InputError, and the session can be called again.
        """
        is_plain = not on_device and out is None and stream is None
        if is_plain and self._run_all and type(input_feed) is dict:
            # The usual call goes straight to C++. Whatever that declines is handled below.
            arrays = [x for n in self._input_names if type(x := input_feed.get(n)) is np.ndarray]
            if len(arrays) == len(input_feed) == len(self._input_names):
                try:
                    results = self._run_all(*arrays)
                except (BufferError, TypeError):  # numpy cannot export one of them.
                    results = None
                except Exception:
                    with native_errors():
                        raise
                if results is not None:
                    if len(self._positions) == 1:
                        results = [np.from_dlpack(results)]
                    else:
                        results = list(map(np.from_dlpack, results))
                    return results if output_names is None else self._named(results, output_names)
        return self._prepared(output_names, input_feed, on_device, out, stream)()

    def run_async(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """As ONNX Runtime's: another thread runs it, and calls `callback(results, user_data, err)`.

        `err` is empty, or else the message of the failure. Inputs that do not fit raise at once.
        The arrays must not change until the callback. `run_options` has no effect.
        """
        call = self._prepared(output_names, input_feed, False, None, None)

        def work() -> None:
            self._in_pool.is_set = True
            try:
                results, message = call(), ""
            except Exception as error:
                results, message = [], str(error) or repr(error)
            try:
                callback(results, user_data, message)
            except Exception:
                log.exception("The callback of run_async failed.")

        if not self._is_open:
            raise InputError("This session is closed. Load the artifact again.")
        fresh = ThreadPoolExecutor(self.executor.concurrency, "harness")
        self._pools.setdefault(os.getpid(), fresh).submit(work)

    def _wanted(self, names: Names) -> list[int]:
        wanted = []
        for name in () if names is None else [names] if isinstance(names, str) else names:
            if not isinstance(name, str):
                raise InputError(f"Give the outputs by their names, not as {type(name).__name__}.")
            require_choice("output", name, self._positions)
            wanted.append(self._positions[name])
        return wanted or list(range(len(self.artifact.manifest.outputs)))

    def _named(self, results: list[np.ndarray], names: Names) -> list[np.ndarray]:
        wanted = self._wanted(names)
        return [
            results[n].copy() if n in wanted[:at] else results[n] for at, n in enumerate(wanted)
        ]

    def _prepared(
        self, names: Names, feeds: Mapping[str, Any], on_device: bool, out: Any, stream: Any
    ) -> Callable[[], list[Any]]:
        """Checks the arguments, and gives the call."""
        wanted, chosen = self._wanted(names), specialisation_for(self._builds, feeds)
        manifest, tail = self._builds[chosen].manifest, self._tails[chosen]
        has_state = isinstance(feeds, Mapping) and RANDOM_STATE.name in feeds
        inputs = ordered_inputs(manifest.inputs if has_state else manifest.user_inputs, feeds)
        into = output_buffers([manifest.outputs[n] for n in wanted], out)
        if tail is None:
            return partial(self.executor.run, inputs, wanted, into, on_device, stream)
        if on_device or out:
            raise InputError(
                "This model ends on the host, so its results cannot stay on a GPU or go into `out`."
            )
        everything = range(len(manifest.library_outputs))
        return lambda: tail(self.executor.run(inputs, everything, stream=stream), wanted)

    def close(self) -> None:
        """Wait for the calls in progress, and free its memory."""
        self._is_open = False
        if pool := self._pools.get(os.getpid()):
            pool.shutdown(wait=not hasattr(self._in_pool, "is_set"))
        self.executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
