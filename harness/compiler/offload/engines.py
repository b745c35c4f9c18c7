"""Building regions, and finding the node at fault when TensorRT refuses one."""

import bisect
import tempfile
from collections.abc import Callable
from pathlib import Path

from harness.artifact import sha256
from harness.compiler.dataflow import Binding, Expr, op_name
from harness.compiler.offload.export import ExportedRegion, export_region
from harness.compiler.offload.stages import Region, is_glue
from harness.graph import storage
from harness.journal import log
from harness.machine import cache_folder
from harness.trt.build import RefusedError, build_engine
from harness.trt.library import TensorRt


class EngineBuilder:
    def __init__(
        self, tensorrt: TensorRt, capability: int | None, label: Callable[[Expr], str]
    ) -> None:
        self._tensorrt, self._capability, self._label = tensorrt, capability, label
        self._outcomes: dict[str, bytes | RefusedError] = {}

    def attempt(self, region: ExportedRegion) -> bytes | RefusedError:
        with tempfile.TemporaryDirectory(dir=cache_folder("models")) as folder:
            storage.write(region.model, path := Path(folder, "region.onnx"))
            key = "".join(map(sha256, sorted(Path(folder).iterdir())))
            if key not in self._outcomes:
                interface = [*region.inputs, *region.outputs]
                try:
                    plan = build_engine(self._tensorrt, path, interface, self._capability)
                    self._outcomes[key] = plan
                except RefusedError as refusal:
                    self._outcomes[key] = refusal
        return self._outcomes[key]

    def blame(
        self, region: Region, exported: ExportedRegion, refusal: RefusedError
    ) -> dict[Expr, str]:
        """The bindings of a refused region that should go back to TVM, with the reasons."""
        log.info("Looking for the node that TensorRT refuses")
        bindings = region.bindings
        named = exported.owners.get(refusal.node or "")
        culprit = next((binding for binding in bindings if binding.var.same_as(named)), None)
        if culprit is None:
            counts = range(1, len(bindings))
            last = bisect.bisect(counts, False, key=lambda n: bool(self._refusal(bindings[:n])))
            culprit = next(b for b in reversed(bindings[: last + 1]) if not is_glue(b))
        refusals = {culprit.var: refusal}
        if self._refusal([culprit]):
            # Networks repeat themselves, and trying one node is far cheaper than another search.
            for other in bindings:
                if op_name(other.value) == op_name(culprit.value):
                    refusals |= {other.var: found} if (found := self._refusal([other])) else {}
        return {var: f"TensorRT refuses it: {found.reason}" for var, found in refusals.items()}

    def _refusal(self, bindings: list[Binding]) -> RefusedError | None:
        part = Region.of(bindings)
        outcome = self.attempt(export_region(part, self._label)) if part.inputs else None
        return outcome if isinstance(outcome, RefusedError) else None
