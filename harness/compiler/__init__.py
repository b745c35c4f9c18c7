"""From a static ONNX graph to a library. The only part that uses TVM's compiler."""

import sys

from harness.machine import require_pinned_tvm

require_pinned_tvm()
_excepthook = sys.excepthook

import tvm  # noqa: E402, F401

# TVM's own hook terminates every child process of the program that imported it.
sys.excepthook = _excepthook
