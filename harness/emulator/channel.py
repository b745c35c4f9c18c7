"""Messages between a session and its emulator's process: a JSON header, and arrays."""

import io
import json
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from harness.support.arrays import read_arrays, write_arrays


def send(channel: Connection, header: dict[str, Any], arrays: Sequence[np.ndarray] = ()) -> None:
    packed = io.BytesIO()
    write_arrays(packed, {str(index): array for index, array in enumerate(arrays)})
    channel.send_bytes(json.dumps(header).encode())
    channel.send_bytes(packed.getbuffer())


def receive(channel: Connection) -> tuple[dict[str, Any], list[np.ndarray]]:
    header = json.loads(channel.recv_bytes())
    return header, list(read_arrays(io.BytesIO(channel.recv_bytes())).values())
