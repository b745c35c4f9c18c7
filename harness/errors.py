"""Errors that are the user's to act on. Anything else that escapes is a bug."""


class HarnessError(Exception):
    """Names a cause, the node or file concerned, and what to do next."""

    exit_status = 1


class CheckError(HarnessError):
    """A check that was asked for did not hold."""


class EmulationError(CheckError):
    """The emulator caught something that would fail, or be undefined, on a GPU."""


class InputError(HarnessError, ValueError):
    """A model, artifact, option or tensor cannot be used as given."""

    exit_status = 2


class UnsupportedError(InputError):
    """A node cannot be compiled."""

    def __init__(self, node: str, op: str, reason: str) -> None:
        super().__init__(f"Cannot compile node '{node}' ({op}): {reason}")
        self.node, self.op, self.reason = node, op, reason


class MachineError(HarnessError):
    """This machine lacks a package, a tool or a device."""

    exit_status = 3
