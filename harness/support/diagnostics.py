"""What a build has to tell its user: findings, rewrites and where the time went."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from harness.errors import CheckError

log = logging.getLogger("harness")
_ABOUT_THE_MACHINE = ("default_arch", "engines_deferred", "unlisted_gpu")


@dataclass(frozen=True)
class Finding:
    kind: str
    node: str | None
    message: str


@dataclass(frozen=True)
class FrozenRouter(Finding):
    experts: int
    missing: list[int] = field(hash=False)


@dataclass
class Diagnostics:
    findings: list[Finding] = field(default_factory=list)
    rewrites: list[Finding] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    before_pass: Callable[[str], None] = lambda name: None

    def found(self, kind: str, node: str | None, message: str) -> None:
        """Record something that the user should know."""
        self.findings.append(Finding(kind, node, message))

    def rewrote(self, kind: str, node: str | None, message: str) -> None:
        """Record a change to what the model accepts or computes."""
        self.rewrites.append(Finding(kind, node, message))

    def require_no_findings(self) -> None:
        """For --strict. Findings about the machine, and not the model, pass."""
        found = [item for item in self.findings if item.kind not in _ABOUT_THE_MACHINE]
        if lines := "".join(f"\n  {item.node or item.kind}: {item.message}" for item in found):
            raise CheckError(f"--strict is given, and the model has findings:{lines}")

    @contextmanager
    def stage(self, name: str, activity: str) -> Iterator[None]:
        """Announce a stage, and add its duration to `seconds`."""
        log.info(activity)
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start
