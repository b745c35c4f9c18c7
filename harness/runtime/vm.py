"""The Relax virtual machine, from TVM's runtime libraries alone: `import tvm` takes seconds."""

import ctypes
import functools
import math
import platform
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import tvm_ffi

from harness.artifact.manifest import WEIGHTS, Weight
from harness.artifact.store import Artifact
from harness.errors import InputError, MachineError
from harness.support.machine import PINNED, cpu_features, package_folder, require_pinned_tvm

CPU, CUDA = 1, 2  # DLPack's device types.
_OWN_MEMORY = 1  # TVM's naive allocator: what a session frees goes back to the system.
_registry_lock = threading.Lock()


@functools.cache
def load_library(name: str) -> None:
    require_pinned_tvm()
    try:
        ctypes.CDLL(str(package_folder("tvm") / "lib" / name), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise MachineError(f"Cannot load TVM's {name}: {error}") from error


def require_runnable(artifact: Artifact) -> None:
    """A library for another CPU or another TVM would crash rather than fail."""
    manifest, again = artifact.manifest, "Compile it again here"
    if manifest.host["machine"] != platform.machine():
        raise InputError(f"{artifact.folder} is built for {manifest.host['machine']}. {again}.")
    if lacking := sorted(set(manifest.host["features"]) - cpu_features()):
        raise MachineError(
            f"{artifact.folder} needs a CPU with {', '.join(lacking)}. {again}, or with --arch."
        )
    if (built_with := manifest.versions["apache-tvm"]) != PINNED["apache-tvm"]:
        raise InputError(f"{artifact.folder} is built with TVM {built_with}. {again}.")


# The weights that are on a device. The specialisations of one session share them.
Loaded = dict[Weight, Any]


class VirtualMachine:
    """Its results live in its own workspace, and the next call overwrites them."""

    def __init__(
        self,
        artifact: Artifact,
        device: tuple[int, int],
        loaded: Loaded,
        functions: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        load_library("libtvm_runtime.so")
        host = () if device[0] == CPU else (CPU, 0, _OWN_MEMORY)
        manifest = artifact.manifest
        with _provided(functions or {}), _unshared_library(artifact) as library:
            self._executable = tvm_ffi.load_module(library, keep_module_alive=False)
            self.native = _borrowed(library)
            self._machine = self._executable["vm_load_executable"]()
            self._machine["vm_initialization"](*device, _OWN_MEMORY, *host)
        for weight in manifest.weights:
            if weight not in loaded:
                with artifact.open_file(WEIGHTS) as file:
                    loaded[weight] = _read_weight(file, weight, device)
        self._main = self._machine["main"]
        self._weights = list(map(loaded.get, manifest.weights))
        self.workspace = self.allocate_workspace()

    def allocate_workspace(self) -> list[Any]:
        return list(self._machine["workspace"]())

    def __call__(self, inputs: list[Any]) -> list[Any]:
        return list(self._main(*inputs, *self._weights, *self.workspace))

    def function(self, name: str) -> Any:
        return self._executable.get_function(name, query_imports=True)

    def instrument(self, observer: Callable[..., None]) -> None:
        """It is called before and after each kernel, from now on."""
        self._machine["set_instrument"](observer)


def _borrowed(library: str) -> ctypes.CDLL:
    """The C functions of a library that is loaded, without keeping it loaded."""
    native = ctypes.CDLL(library)
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(native._handle))
    return native


def _read_weight(file: BinaryIO, weight: Weight, device: tuple[int, int]) -> Any:
    array = np.fromfile(file, weight.dtype, math.prod(weight.shape), offset=weight.offset)
    tensor = empty_tensor(weight.shape, weight.dtype, device)
    copy = tvm_ffi.get_global_func("runtime.TVMTensorCopyFromBytes")
    copy(tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
    return tensor


def empty_tensor(shape: tuple[int, ...], dtype: str, device: tuple[int, int]) -> Any:
    load_library("libtvm_runtime.so")
    allocate = tvm_ffi.get_global_func("runtime.TVMTensorAllocWithScope")
    return allocate(tvm_ffi.Shape(shape), tvm_ffi.dtype(dtype), tvm_ffi.Device(*device), None)


@contextmanager
def _provided(functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """A machine binds global functions when it is made, so they need only exist for that long."""
    with _registry_lock:
        displaced = {name: tvm_ffi.get_global_func(name, allow_missing=True) for name in functions}
        try:
            for name, function in functions.items():
                tvm_ffi.register_global_func(name, function, override=True)
            yield
        finally:
            for name, before in displaced.items():
                if before is None:
                    tvm_ffi.remove_global_func(name)
                else:
                    tvm_ffi.register_global_func(name, before, override=True)


@contextmanager
def _unshared_library(artifact: Artifact) -> Iterator[str]:
    """A copy with a unique path. The dynamic loader knows a library by its path, and would give a
    second session the first one's model and engines, even after a rebuild."""
    name = artifact.manifest.library
    with artifact.private_copy([name]) as folder:
        yield str((folder / name).rename(folder / f"{uuid.uuid4().hex}.so"))
