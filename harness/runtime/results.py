"""Handing a CPU session's results to the caller, the large ones with no copy.

The caller gets the storage that the kernels wrote, and the next call gets another. One that the
caller has let go of is used again, since fresh pages cost more than the kernel that fills them.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm_ffi

from harness.runtime.vm import VirtualMachine

WORTH_LENDING, MOST_SPARES = 256 << 10, 2


class Loan:
    """The owner of a result's memory. It dies with the last view of it, and returns the storage."""

    def __init__(self, view: np.ndarray, storage: Any, spares: deque[Any]) -> None:
        self.__array_interface__ = view.__array_interface__
        self._storage, self._spares = storage, spares

    def __del__(self) -> None:
        self._spares.append(self._storage)


class Results:
    def __init__(self, machine: VirtualMachine) -> None:
        self._machine = machine
        self._slots = {_address(storage): n for n, storage in enumerate(machine.workspace)}
        self._spares: dict[int, deque[Any]] = defaultdict(lambda: deque(maxlen=MOST_SPARES))
        self._lent: set[int] = set()

    def replace_lent(self) -> None:
        """Call this before the machine runs."""
        fresh: Sequence[Any] = ()
        for slot in list(self._lent):
            if self._spares[slot]:
                storage = self._spares[slot].pop()
            else:
                fresh = fresh or self._machine.allocate_workspace()
                storage = fresh[slot]
            self._machine.workspace[slot], self._slots[_address(storage)] = storage, slot
            self._lent.remove(slot)

    def owned(self, view: np.ndarray) -> np.ndarray:
        """An input, a weight or a second result in one storage is copied."""
        if view.nbytes < WORTH_LENDING or view.ctypes.data not in self._slots:
            return view.copy()
        self._lent.add(slot := self._slots.pop(view.ctypes.data))
        return np.asarray(Loan(view, self._machine.workspace[slot], self._spares[slot]))


def _address(storage: Any) -> int:
    tensor_in = tvm_ffi.get_global_func("vm.builtin.alloc_tensor")
    return int(tensor_in(storage, 0, tvm_ffi.Shape((0,)), tvm_ffi.dtype("uint8")).data_ptr())
