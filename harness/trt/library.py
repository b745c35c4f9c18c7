"""Finding the installed TensorRT, and what differs between its flavours."""

import functools
import importlib
import importlib.util
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from harness.errors import MachineError
from harness.journal import log
from harness.machine import find_gpu
from harness.options import require_choice

STANDARD, RTX = "tensorrt", "tensorrt_rtx"
INSTALL = "pip install 'relax-harness[rtx]' (or [tensorrt], for data-centre GPUs and Jetson)"
_OLDEST_STANDARD = 10
_NUMPY_TYPES = {"FLOAT": "float32", "HALF": "float16"}


class TensorRt:
    def __init__(self, flavour: str, api: Any) -> None:
        self.flavour, self.api, self.version = flavour, api, str(api.__version__)
        self._errors: list[str] = []
        self._lock = threading.RLock()
        errors = self._errors

        class Logger(api.ILogger):
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(api.ILogger.Severity.ERROR):
                    errors.append(message.strip())
                log.debug("TensorRT: %s", message)

        # TensorRT keeps the first logger of a process for good.
        self.logger = Logger()

    def __str__(self) -> str:
        return f"{'TensorRT-RTX' if self.is_rtx else 'TensorRT'} {self.version}"

    @property
    def is_rtx(self) -> bool:
        return self.flavour == RTX

    @property
    def can_build(self) -> bool:
        return self.is_rtx or find_gpu() is not None

    def lists(self, capability: int) -> bool:
        """Whether this flavour names the GPU among those that it supports."""
        return not self.is_rtx or hasattr(self.api.ComputeCapability, f"SM{capability}")

    @contextmanager
    def collecting_errors(self) -> Iterator[list[str]]:
        """TensorRT fails by returning None or False, and tells only its logger why."""
        with self._lock:
            self._errors.clear()
            yield self._errors


def numpy_type(dtype: Any) -> str:
    return _NUMPY_TYPES.get(dtype.name, dtype.name.lower())


def installed_flavours() -> list[str]:
    return [flavour for flavour in (STANDARD, RTX) if importlib.util.find_spec(flavour)]


def find_tensorrt(preferred: str | None = None) -> TensorRt:
    """With both installed: HARNESS_TENSORRT, else `preferred`, else one that can build here."""
    installed = installed_flavours()
    if chosen := os.environ.get("HARNESS_TENSORRT"):
        require_choice("HARNESS_TENSORRT", chosen, (STANDARD, RTX))
        installed = [flavour for flavour in installed if flavour == chosen]
    if not installed:
        raise MachineError(f"{chosen or 'TensorRT'} is not installed. Run: {INSTALL}")
    if preferred in installed:
        return _open(preferred)
    return _open(installed[0 if find_gpu() else -1])


@functools.cache
def _open(flavour: str) -> TensorRt:
    try:
        api = importlib.import_module(flavour)
    except (ImportError, OSError) as error:
        raise MachineError(f"{flavour} does not load: {error}. Run: {INSTALL}") from error
    if flavour == STANDARD and int(api.__version__.split(".")[0]) < _OLDEST_STANDARD:
        raise MachineError(
            f"TensorRT {_OLDEST_STANDARD} or later is needed, not {api.__version__}. Run: {INSTALL}"
        )
    return TensorRt(flavour, api)
