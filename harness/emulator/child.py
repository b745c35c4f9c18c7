"""The emulator's process. Arguments: the artifact, a specialisation, and a channel."""

import os
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from harness.artifact.store import Artifact
from harness.emulator.channel import receive, send
from harness.errors import HarnessError
from harness.support.options import compute_capability


def serve(folder: str, specialisation: int, channel: Connection) -> None:
    # tvm_ffi imports torch if it can, which takes seconds and may start the real CUDA.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from harness.emulator.device import EmulatedDevice
    from harness.runtime.gpu import open_on_gpu

    artifact = Artifact.open(folder).specialisations[specialisation]
    device = EmulatedDevice(compute_capability(artifact.manifest.arch))
    try:
        executor, outputs = open_on_gpu(artifact, device), list[Any]()
        while True:
            device.raise_fault()
            send(
                channel, {"statistics": device.statistics(), "trace": device.stop_trace()}, outputs
            )
            request, inputs = receive(channel)
            if request.get("trace"):
                device.start_trace()
            outputs = executor.run(inputs, request["wanted"], on_device=False)
    except Exception:
        device.raise_fault()  # It is the cause of whatever else went wrong.
        raise


def main() -> None:
    channel = Connection(int(sys.argv[3]))
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        try:
            serve(sys.argv[1], int(sys.argv[2]), channel)
        except HarnessError as error:
            send(channel, {"error": str(error), "exit_status": error.exit_status})
        except (EOFError, ConnectionError):
            raise
        except Exception:
            send(channel, {"error": traceback.format_exc(), "exit_status": 1})
    os._exit(0)


if __name__ == "__main__":
    main()
