"""The artifact on disk: its manifest and its build record."""

import hashlib
import io
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from harness.checks import STATUS, Check
from harness.errors import InputError, MachineError
from harness.journal import Finding
from harness.machine import scratch_folder
from harness.snapshot import Snapshot
from harness.staging import no_swap_in_progress

FORMAT = "relax-harness"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
BUILD_RECORD = "build.json"
LIBRARY = "model.so"
WEIGHTS = "weights.bin"
# Starts the name of an output that is true while a pinned branch is right.
GUARD_PREFIX = "pinned if:"
DYNAMIC = -1  # In an output's shape: a size that depends on the data.
# Packed functions that a library for the GPU calls, and that the runtime provides.
SYNCHRONISE = "harness.synchronise"
FOLLOWS = "harness.follows"
REGION_PREFIX = "harness.region"


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "TensorSpec":
        return cls(data["name"], data["dtype"], tuple(data["shape"]))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


# A function of each CPU library, and its argument, that measures the cores' arithmetic peak.
PEAK = TensorSpec("harness_peak", "float32", (16384,))


@dataclass(frozen=True)
class CpuSpec:
    """`kernels` is a file that gives each kernel's nodes and FLOPs; `peak_flops` are PEAK's."""

    scratch_bytes: int
    peak_flops: int
    kernels: str


@dataclass(frozen=True)
class Weight:
    """A dense tensor in the file WEIGHTS."""

    offset: int
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class RegionSpec:
    """A TensorRT region. The library calls it as `symbol(*inputs, *outputs)`.

    `data` is the file with a large region's weights.
    """

    symbol: str
    onnx: str
    engine: str | None
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    data: str | None = None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "RegionSpec":
        return cls(**data | _tensor_lists(data))

    @property
    def files(self) -> list[str]:
        return [self.onnx, self.data] if self.data else [self.onnx]


@dataclass(frozen=True)
class KernelSpec:
    """CUDA kernels: a cubin for `arch`, and PTX that the driver compiles for later GPUs."""

    arch: str
    source: str
    cubin: str
    ptx: str


@dataclass(frozen=True)
class TailSpec:
    """The part of the model that runs on the host. The library gives its `inputs`."""

    program: str
    constants: str
    inputs: list[TensorSpec]

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "TailSpec":
        return cls(
            data["program"], data["constants"], list(map(TensorSpec.from_json, data["inputs"]))
        )


@dataclass
class Manifest:
    """All that follows from the model, the options and the versions, and nothing else.

    It describes the build for the first shapes; `further` describes those for the others.
    """

    target: str
    precision: str
    arch: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    model_sha256: str
    versions: dict[str, str]
    host: dict[str, Any]
    capture_obstacle: str | None = None
    regions: list[RegionSpec] = field(default_factory=list)
    kernels: KernelSpec | None = None
    cpu: CpuSpec | None = None
    constants: str | None = None
    tail: TailSpec | None = None
    guards: list[TensorSpec] = field(default_factory=list)  # Only older builds: see `checks`.
    rewrites: list[Finding] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)
    data_sha256: dict[str, str] = field(default_factory=dict)
    library: str = LIBRARY
    weights: list[Weight] = field(default_factory=list)
    further: list["Manifest"] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)

    @property
    def engines(self) -> list[str]:
        regions = (region for build in (self, *self.further) for region in build.regions)
        return [region.engine for region in regions if region.engine]

    @property
    def library_outputs(self) -> list[TensorSpec]:
        results = self.tail.inputs if self.tail else self.outputs + self.guards
        has_status = any(check.place == "library" for check in self.checks)
        return [*results, TensorSpec(STATUS, "int32", (1,))] if has_status else results

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Manifest":
        fields = {key: value for key, value in data.items() if not key.startswith("format")}
        fields |= _tensor_lists(data)
        fields["regions"] = [RegionSpec.from_json(region) for region in data["regions"]]
        fields["kernels"] = data["kernels"] and KernelSpec(**data["kernels"])
        fields["cpu"] = data.get("cpu") and CpuSpec(**data["cpu"])
        fields["tail"] = data.get("tail") and TailSpec.from_json(data["tail"])
        fields["guards"] = list(map(TensorSpec.from_json, data.get("guards", ())))
        fields["checks"] = list(map(Check.from_json, data.get("checks", ())))
        fields["rewrites"] = [Finding(**rewrite) for rewrite in data["rewrites"]]
        weights = data.get("weights", ())
        fields["weights"] = [Weight(w["offset"], w["dtype"], tuple(w["shape"])) for w in weights]
        fields["further"] = list(map(cls.from_json, data.get("further", ())))
        return cls(**fields)

    def needed_files(self) -> list[str]:
        """Every file but the engines, which can be built again from their regions."""
        names = [self.library, *(name for region in self.regions for name in region.files)]
        names += [name for build in self.further for name in build.needed_files()]
        if self.cpu:
            names.append(self.cpu.kernels)
        if self.weights:
            names.append(WEIGHTS)
        if self.kernels:
            names += [self.kernels.source, self.kernels.cubin, self.kernels.ptx]
        if self.tail:
            names += [self.tail.program, self.tail.constants]
        return sorted({*names, self.constants} if self.constants else set(names))

    def all_files(self) -> list[str]:
        """The build record and the engines may be missing from a working artifact."""
        return [MANIFEST, BUILD_RECORD, *self.needed_files(), *self.engines]


def _tensor_lists(data: dict[str, Any]) -> dict[str, Any]:
    return {key: list(map(TensorSpec.from_json, data[key])) for key in ("inputs", "outputs")}


@dataclass(frozen=True)
class Artifact:
    """One whole version of an artifact, with its files held open until it is closed or collected.

    Read them with `read`, `open_file` or `copy_to`. By then, `folder` may hold a newer build.
    """

    folder: Path
    manifest: Manifest
    build_record: dict[str, Any]
    _files: Snapshot = field(repr=False, compare=False)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Artifact":
        """Read an artifact and check its files against their hashes."""
        while (artifact := cls._open_current(path)) is None:
            pass
        for name in artifact.manifest.needed_files():
            if not artifact.holds(name):
                raise _damaged(path, f"{name} is missing")
            if artifact.sha256(name) != artifact.manifest.files.get(name):
                raise _damaged(path, f"{name} does not match its hash")
        return artifact

    @classmethod
    def _open_current(cls, path: str | os.PathLike[str]) -> "Artifact | None":
        """None if another build took the folder's place while its files were being opened."""
        folder = Path(os.path.realpath(path))
        try:
            files = _snapshot_of(folder)
        except (FileNotFoundError, NotADirectoryError):
            raise _not_an_artifact(path) from None
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        try:
            manifest, build_record = _read_index(files, path)
        except InputError:
            if files.is_current():
                raise
            return None
        return cls(folder, manifest, build_record, files) if files.is_current() else None

    def holds(self, name: str) -> bool:
        return name in self._files

    def open_file(self, name: str) -> io.BufferedReader:
        return self._files.open(name)

    def read(self, name: str) -> bytes:
        with self.open_file(name) as file:
            return file.read()

    def sha256(self, name: str) -> str:
        with self.open_file(name) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def copy_to(self, folder: Path, names: Iterable[str] | None = None) -> None:
        """Copy the named files, or all of them."""
        for name in filter(self.holds, self.manifest.all_files() if names is None else names):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with self.open_file(name) as file, (folder / name).open("wb") as copy:
                shutil.copyfileobj(file, copy)

    @contextmanager
    def private_copy(self, names: Iterable[str] | None = None) -> Iterator[Path]:
        """A temporary folder with those files, for a library or a process that needs paths."""
        with tempfile.TemporaryDirectory(prefix="harness-", dir=scratch_folder()) as folder:
            try:
                self.copy_to(Path(folder), names)
            except OSError as error:
                raise MachineError(f"Cannot write {folder}: {error.strerror}.") from error
            yield Path(folder)

    def close(self) -> None:
        """Also closes its specialisations. The manifest and the build record stay usable."""
        self._files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def dependencies(self) -> list[Path]:
        """Its own files, and the model and external data that `verify` needs."""
        paths = [self.folder / name for name in self.manifest.all_files()]
        if recorded := self.build_record.get("source", {}).get("path"):
            model = Path(recorded)
            paths += [model, *(model.parent / name for name in self.manifest.data_sha256)]
        return paths

    def has_source(self, model: Path) -> bool:
        """Whether it was built from that file and its external data, as they are now."""
        hashes = {model.name: self.manifest.model_sha256, **self.manifest.data_sha256}
        files = {model.parent / name: expected for name, expected in hashes.items()}
        return all(file.is_file() and sha256(file) == files[file] for file in files)

    @property
    def specialisations(self) -> list["Artifact"]:
        """One for each set of input shapes."""
        builds = replace(self.manifest, further=[]), *self.manifest.further
        return [replace(self, manifest=build) for build in builds]


def _snapshot_of(folder: Path) -> Snapshot:
    try:
        return Snapshot(folder)
    except FileNotFoundError:
        with no_swap_in_progress(folder):
            return Snapshot(folder)


def _read_index(files: Snapshot, path: str | os.PathLike[str]) -> tuple[Manifest, dict[str, Any]]:
    """Read the manifest and the build record, and open every file that they name."""

    def parsed(name: str) -> Any:
        with files.open(name) as file:
            return json.load(file)

    try:
        files.add(MANIFEST)
        if MANIFEST not in files:
            raise _not_an_artifact(path)
        data = parsed(MANIFEST)
        if (version := data["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. "
                "Run: pip install --upgrade relax-harness"
            )
        manifest = Manifest.from_json(data)
        for name in manifest.all_files():
            files.add(name)
        return manifest, dict(parsed(BUILD_RECORD)) if BUILD_RECORD in files else {}
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {error.filename} in {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path, f"{MANIFEST} or {BUILD_RECORD} is unreadable: {error}") from error


def _not_an_artifact(path: str | os.PathLike[str]) -> InputError:
    return InputError(
        f"{path} is not an artifact: it has no {MANIFEST}. Make one with `harness compile`."
    )


def _damaged(path: str | os.PathLike[str], why: str) -> InputError:
    return InputError(f"The artifact {path} is damaged: {why}. Copy or compile it again.")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def seal(folder: Path, manifest: Manifest, build_record: dict[str, Any]) -> None:
    """Hash the files in `folder`, and write the manifest and the build record beside them."""
    manifest.files = {name: sha256(folder / name) for name in manifest.needed_files()}
    for name, data in ((MANIFEST, manifest.to_json()), (BUILD_RECORD, build_record)):
        (folder / name).write_text(json.dumps(data, indent=2) + "\n")


def require_replaceable(destination: Path) -> None:
    """Only nothing, an empty folder or an artifact may be written over."""
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    try:
        manifest = json.loads((destination / MANIFEST).read_bytes())
        ours = {MANIFEST, BUILD_RECORD, *manifest["files"]} if manifest["format"] == FORMAT else ()
        builds = manifest, *manifest.get("further", ())
        engines = {region["engine"] for build in builds for region in build["regions"]}
    except (OSError, ValueError, KeyError, TypeError):
        ours = ()
    if not ours:
        raise InputError(f"{destination} exists and is not an artifact. Choose another -o.")
    for path in destination.rglob("*"):
        name = path.relative_to(destination).as_posix()
        if not path.is_dir() and name not in ours and name not in engines:
            raise InputError(
                f"{destination} holds {name}, which is no part of the artifact and would be lost. "
                "Move it, or choose another -o."
            )
