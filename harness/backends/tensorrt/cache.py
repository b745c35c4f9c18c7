"""Engines built at load, and TensorRT's own caches. Doing without them only costs time."""

import hashlib
from pathlib import Path

from harness.backends.tensorrt.library import TensorRt
from harness.errors import InputError, MachineError
from harness.support.diagnostics import log
from harness.support.machine import cache_folder, find_gpu
from harness.support.staging import staged_file


class CacheEntry:
    """Named after all that makes its content stale, so that a stale one is never opened."""

    def __init__(self, tensorrt: TensorRt, model: bytes, kind: str, device: int = 0) -> None:
        key = hashlib.sha256(model)
        key.update(f"{tensorrt} {find_gpu(device)}".encode())
        self._name, self._kind = f"{key.hexdigest()[:32]}.{kind}", kind

    def read(self) -> bytes:
        """Empty if there is none."""
        try:
            return self._file().read_bytes()
        except OSError:
            return b""

    def write(self, content: bytes) -> None:
        try:
            with staged_file(self._file()) as staging:
                staging.write_bytes(content)
        except (InputError, MachineError) as error:
            log.warning("TensorRT's %s will not be cached. %s", self._kind, error)

    def _file(self) -> Path:
        return cache_folder("tensorrt") / self._name
