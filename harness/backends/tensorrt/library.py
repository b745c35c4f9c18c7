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
from harness.ops.dtypes import DTYPES
from harness.support.diagnostics import log
from harness.support.machine import Gpu, find_gpu, is_jetson
from harness.support.options import require_choice

STANDARD, RTX = "tensorrt", "tensorrt_rtx"
_OLDEST_STANDARD = 10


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
    names = (name for name, known in DTYPES.items() if known.tensorrt == dtype.name)
    return next(names, dtype.name.lower())


def installed_flavours() -> list[str]:
    return [flavour for flavour in (STANDARD, RTX) if importlib.util.find_spec(flavour)]


def install_advice(flavour: str | None = None) -> str:
    if is_jetson():
        return (
            "JetPack provides TensorRT. Run: apt install python3-libnvinfer, and make the "
            "environment with `python3 -m venv --system-site-packages`."
        )
    if flavour is None:
        return "Run: pip install 'relax-harness[rtx]' (or [tensorrt], for data-centre GPUs)"
    return f"Run: pip install 'relax-harness[{'rtx' if flavour == RTX else 'tensorrt'}]'"


def require_listed(tensorrt: TensorRt, gpu: Gpu | None) -> None:
    if gpu and not tensorrt.lists(gpu.capability):
        raise MachineError(
            f"{tensorrt} does not support {gpu.name} ({gpu.arch}), which needs standard TensorRT. "
            + install_advice(STANDARD)
        )


def find_tensorrt(preferred: str | None = None, device: int = 0) -> TensorRt:
    """With both installed: HARNESS_TENSORRT, else one that lists the GPU, else `preferred`, else
    one that can build here."""
    installed = installed_flavours()
    if chosen := os.environ.get("HARNESS_TENSORRT"):
        require_choice("HARNESS_TENSORRT", chosen, (STANDARD, RTX))
        installed = [flavour for flavour in installed if flavour == chosen]
    if not installed:
        raise MachineError(f"{chosen or 'TensorRT'} is not installed. {install_advice(chosen)}")
    gpu = find_gpu(device)
    first = _open(preferred if preferred in installed else installed[0 if gpu else -1])
    if gpu and not first.lists(gpu.capability) and STANDARD in installed:
        return _open(STANDARD)
    return first


@functools.cache
def _open(flavour: str) -> TensorRt:
    try:
        api = importlib.import_module(flavour)
    except (ImportError, OSError) as error:
        raise MachineError(
            f"{flavour} does not load: {error}. {install_advice(flavour)}"
        ) from error
    if flavour == STANDARD and int(api.__version__.split(".")[0]) < _OLDEST_STANDARD:
        raise MachineError(
            f"TensorRT {_OLDEST_STANDARD} or later is needed, not {api.__version__}. "
            + install_advice(flavour)
        )
    return TensorRt(flavour, api)
