"""What the fork server imports once, for all trials. Nothing here may initialise CUDA."""

import importlib
import sys

# tvm-ffi would import PyTorch and ask it for a GPU.
sys.modules.setdefault("torch", None)  # type: ignore[arg-type]

for module in ("harness.backends.build", "harness.tools.debug.trials"):
    importlib.import_module(module)
