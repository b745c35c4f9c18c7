"""Finding a model: a path, or a file to download."""

import hashlib
import http.client
import os
import shutil
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

from harness.artifact import sha256
from harness.errors import InputError, MachineError
from harness.journal import log
from harness.machine import cache_folder
from harness.staging import staged_file

_PATIENCE_SECONDS = 60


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
    try:
        return Path(huggingface_hub.hf_hub_download("/".join(parts[:2]), parts[2]))
    except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError, ValueError) as error:
        raise InputError(f"Cannot find {address}: {error}") from error
    except OSError as error:
        raise MachineError(f"Cannot download {address}: {error}") from error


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
