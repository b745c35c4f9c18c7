"""Helpers for Relax. A package that uses TVM's compiler imports this one first."""

import sys

from harness.support.machine import require_pinned_tvm

require_pinned_tvm()
_excepthook = sys.excepthook

import tvm  # noqa: E402, F401

# TVM's own hook terminates every child process of the program that imported it.
sys.excepthook = _excepthook
