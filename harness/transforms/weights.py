"""Moving large constants out of a library, into the file that an artifact's libraries share."""

import hashlib
from pathlib import Path

import numpy as np
import tvm_ffi
from tvm import relax
from tvm.ir import GenericConst, IRModule

from harness.artifact.manifest import WEIGHTS, Weight
from harness.support.relax.exprs import Expr, array_of, is_constant

# Below this, a constant costs less in the library than as an argument of each call.
_SMALLEST_BYTES = 4096
_ALIGNMENT = 256  # Kernels read the mapped file as it lies.


class WeightFile:
    """Equal bytes are stored once, whichever specialisation brings them."""

    def __init__(self, folder: Path) -> None:
        self._path, self._offsets = folder / WEIGHTS, dict[bytes, int]()

    def lift(self, module: IRModule) -> tuple[IRModule, list[Weight]]:
        """Afterwards `main` takes these weights behind its inputs."""
        parameters: dict[Weight, Expr] = {}

        def lifted(expr: Expr) -> Expr:
            if not is_constant(expr) or array_of(expr).nbytes < _SMALLEST_BYTES:
                return expr
            return parameters.setdefault(self._add(array_of(expr)), relax.Var("weight", expr.ty))

        module, main = module.clone(), module["main"]
        body = tvm_ffi.structural_map(main.body, (GenericConst, lifted))
        everything = [*main.params, *parameters.values()]
        module["main"] = relax.Function(everything, body, main.ret_ty, main.is_pure, main.attrs)
        return module, list(parameters)

    def _add(self, array: np.ndarray) -> Weight:
        content = array.reshape(-1).view(np.uint8).data
        digest = hashlib.blake2b(content).digest()
        if digest not in self._offsets:
            with self._path.open("ab") as file:
                self._offsets[digest] = file.tell()
                file.write(content)
                file.write(bytes(-len(content) % _ALIGNMENT))
        return Weight(self._offsets[digest], array.dtype.name, array.shape)
