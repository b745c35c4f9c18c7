"""Applying a manifest's run-time checks around a call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.artifact.manifest import GUARD_PREFIX, Manifest
from harness.ops.checks import Check
from harness.ops.dtypes import TensorSpec


class Checker:
    """`status` holds the position of the library's STATUS output, where it has one."""

    def __init__(self, manifest: Manifest) -> None:
        positions = {spec.name: n for n, spec in enumerate(manifest.inputs)}
        self._checks = manifest.checks
        self._on_inputs = [(positions[c.input], c) for c in manifest.checks if c.input is not None]
        has_status = any(check.place == "library" for check in manifest.checks)
        self.status = [len(manifest.library_outputs) - 1] if has_status else []

    def require_host_inputs(self, inputs: Sequence[Any]) -> None:
        for position, check in self._on_inputs:
            if isinstance(inputs[position], np.ndarray):
                check.require(inputs[position])

    def require_device_inputs(self, inputs: Sequence[Any], executor: Any) -> None:
        """After the call, which brings their values to the host with no wait of its own."""
        for position, check in self._on_inputs:
            if not isinstance(inputs[position], np.ndarray):
                check.require(executor.host_input(position))

    def require_status(self, status: np.ndarray) -> None:
        if (number := status.item()) < len(self._checks):
            raise self._checks[number].error()

    def waits_for_tail(self, status: np.ndarray) -> bool:
        """Whether a check failed behind a pinned branch that only the tail can check."""
        number = status.item()
        return number < len(self._checks) and any(c.place == "tail" for c in self._checks[:number])


def require_guards(guards: Sequence[TensorSpec], values: Sequence[np.ndarray]) -> None:
    """Artifacts from before `checks` give each pinned branch an output, true while it is taken."""
    for guard, value in zip(guards, values, strict=True):
        Check(guard.name.removeprefix(GUARD_PREFIX), "If", "pinned_if", (1,), (1,)).require(value)
