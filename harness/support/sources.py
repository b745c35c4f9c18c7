"""Finding a model: a path, or a file to download."""

import hashlib
import http.client
import mmap
import os
import shutil
import urllib.request
from functools import partial
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from harness.errors import InputError, MachineError
from harness.support.diagnostics import log
from harness.support.hashing import sha256
from harness.support.machine import cache_folder
from harness.support.staging import staged_file

_PATIENCE_SECONDS = 60
_LOCATION = b"\n\x08location\x12"  # How protobuf writes the key of external data.


def locate(source: str | os.PathLike[str]) -> Path:
    """The local file for a path or an `hf://ORG/REPO/PATH` address."""
    if str(source).startswith("hf://"):
        return _from_the_hub(str(source))
    path = Path(source)
    if not path.is_file():
        raise InputError(f"There is no model file at {path}.")
    return path


def _from_the_hub(address: str) -> Path:
    import huggingface_hub
    from huggingface_hub import errors

    parts = address.removeprefix("hf://").split("/", 2)
    if len(parts) != 3 or not all(parts):
        raise InputError(f"Cannot read '{address}'. Write it as hf://ORG/REPO/PATH.")
    repository, name = "/".join(parts[:2]), PurePosixPath(parts[2])
    fetch = partial(huggingface_hub.hf_hub_download, repository)
    try:
        path = Path(fetch(str(name)))
        # The loader says what is wrong with files outside the model's folder.
        data = [file for file in _external_data(path) if not {"/", ".."} & set(file.parts)]
        if not data:
            return path
        # The hub's own cache holds links, and external data may not lie behind one.
        folder = cache_folder("hub") / repository
        for file in data:
            fetch(str(name.parent / file), local_dir=folder)
        return Path(fetch(str(name), local_dir=folder))
    except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError, ValueError) as error:
        raise InputError(f"Cannot find {address}: {error}") from error
    except OSError as error:
        raise MachineError(f"Cannot download {address}: {error}") from error


def model_files(model: Path) -> list[Path]:
    """The model and its external data. The loader says what is wrong with an unreadable one."""
    try:
        return [model, *(model.parent / name for name in _external_data(model))]
    except OSError:
        return [model]


def _external_data(model: Path) -> list[PurePosixPath]:
    if not model.stat().st_size:
        return []
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(_LOCATION) < 0:
            return []
    import onnx_ir as ir
    from google.protobuf.message import DecodeError

    try:
        loaded = ir.load(model, "protobuf")
    except (DecodeError, ValueError, ir.serde.SerdeError):
        return []
    bodies: list[ir.Graph | ir.Function] = [loaded.graph, *loaded.functions.values()]
    tensors = [v.const_value for graph in loaded.graphs() for v in graph.initializers.values()]
    tensors += [a.value for body in bodies for n in body.all_nodes() for a in n.attributes.values()]
    named = {tensor.location for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}
    return sorted(PurePosixPath(name) for name in map(os.fsdecode, named) if "\0" not in name)


def recorded_path(model: Path) -> str:
    """A link keeps its place, since external data lies beside it."""
    return str(model.parent.resolve() / model.name)


def download(url: str, checksum: str | None) -> Path:
    """Only a checksum shows that a copy is current, so without one it is fetched again."""
    name = Path(urlsplit(url).path).name.strip(".") or "model.onnx"
    path = cache_folder("downloads") / hashlib.sha256(url.encode()).hexdigest()[:16] / name
    if checksum and path.exists() and sha256(path) == checksum.lower():
        return path
    log.info("Downloading %s", url)
    with staged_file(path) as staging, staging.open("wb") as file:
        try:
            with urllib.request.urlopen(url, timeout=_PATIENCE_SECONDS) as response:
                shutil.copyfileobj(response, file)
                if response.length:
                    raise http.client.IncompleteRead(b"", response.length)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise MachineError(f"Cannot download {url}: {error}") from error
    return path
