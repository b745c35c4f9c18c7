"""Loading the end of a model that the library leaves to the host."""

import json

from harness.arrays import read_arrays
from harness.artifact import Artifact
from harness.host import Program


def load_tail(artifact: Artifact) -> Program | None:
    tail = artifact.manifest.tail
    if tail is None:
        return None
    stored = json.loads((artifact.folder / tail.program).read_bytes())
    return Program(stored["graph"], stored["opset"], read_arrays(artifact.folder / tail.constants))
