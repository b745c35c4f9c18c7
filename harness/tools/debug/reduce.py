"""The least of a model that still shows a fault, by bisection."""

import bisect
from collections.abc import Collection, Sequence

from harness.support.diagnostics import log
from harness.tools.debug.pieces import Cutter, Piece
from harness.tools.debug.trials import Fault, Trial

_MOST_TRIED_ONE_BY_ONE = 12


def reduce(cutter: Cutter, trial: Trial, fault: Fault) -> tuple[Piece, Fault]:
    """The piece's last node is the first at which the model goes wrong."""
    best = [(cutter.whole, fault)]

    def fails(nodes: Sequence[str], outputs: Collection[str] = ()) -> bool:
        if (piece := cutter.cut(nodes, outputs)) is None:
            return False
        log.info("Trying %d nodes, up to %s", len(piece.nodes), piece.nodes[-1])
        found = trial(piece)
        if found is None or (found.kind, found.step) != (fault.kind, fault.step):
            return False
        best.append((piece, found))
        return True

    # Each search ends on its tightest failure, and so leaves that last in `best`.
    nodes = cutter.whole.nodes
    bisect.bisect(range(1, len(nodes)), False, key=lambda end: fails(nodes[:end]))
    piece, found = best[-1]
    last = [str(value.name) for value in piece.model.graph[-1].outputs]
    for wrong in ([name for name in piece.outputs if name in last], found.outputs[:1]):
        if wrong and (wrong == piece.outputs or fails(piece.nodes, wrong)):
            break
    nodes, outputs = best[-1][0].nodes, best[-1][0].outputs
    # Most faults lie in the last few nodes, and small pieces build quickly.
    count = 1
    while count < len(nodes) and not fails(nodes[-count:], outputs):
        count *= 2
    untried = range(count // 2 + 1, min(count, len(nodes)))
    bisect.bisect(untried, False, key=lambda length: fails(nodes[-length:], outputs))
    nodes = best[-1][0].nodes
    for node in nodes[:-1] if 2 < len(nodes) <= _MOST_TRIED_ONE_BY_ONE else ():
        fails([other for other in best[-1][0].nodes if other != node], outputs)
    return best[-1]
