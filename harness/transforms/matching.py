"""Matching the bindings that make up each fused op."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from harness.ops.dtypes import FLOATS
from harness.ops.registry import Trait, has
from harness.support.relax.dataflow import Binding
from harness.support.relax.exprs import Expr, dtype_of, leaves, op_name, shape_of
from harness.transforms.anchors import domain_of, is_anchor
from harness.transforms.layout import Layout
from harness.transforms.operators import static_op
from harness.transforms.views import as_matrix

_MOST_BINDINGS = 32
Readers = dict[Expr, set[int]]


@dataclass(frozen=True)
class Match:
    """An anchor's binding and its epilogue's. Only the last has readers outside the match.

    `moves` gives, for each variable, the reshapes and transposes between the anchor and it.
    """

    bindings: list[Binding]
    moves: dict[Expr, tuple[Expr, ...]]

    @property
    def result(self) -> Expr:
        return self.bindings[-1].var

    def matrix(self, layout: Layout, at: Expr) -> Layout | None:
        """`layout`, broadcast to the variable `at`, as the anchor's [rows, channels]."""
        domain = domain_of(self.bindings[0].var)
        return as_matrix(layout.broadcast(shape_of(at)), self.moves[at], domain)


def readers_in(bindings: Sequence[Binding], read_later: Collection[Expr]) -> Readers:
    """Reads after the block count as those of one more binding."""
    readers: Readers = defaultdict(set)
    for index, binding in enumerate(bindings):
        for leaf in leaves(binding.value):
            readers[leaf].add(index)
    for var in read_later:
        readers[var].add(len(bindings))
    return readers


def find_matches(bindings: Sequence[Binding], readers: Readers) -> list[Match]:
    matches, taken = [], {len(bindings)}
    # Backwards, so that a residual add joins the later of its two anchors.
    for index, binding in reversed(list(enumerate(bindings))):
        if is_anchor(binding.value):
            members, moves = _grow(index, bindings, readers, taken)
            taken.update(members)
            matches.append(Match([bindings[member] for member in members], moves))
    return matches[::-1]


def _grow(
    start: int, bindings: Sequence[Binding], readers: Readers, taken: set[int]
) -> tuple[list[int], dict[Expr, tuple[Expr, ...]]]:
    """Add readers in order while they fit. Keep the longest prefix with one live output."""
    match = Match([bindings[start]], {bindings[start].var: ()})
    members, closed = [start], 1
    waiting = sorted(readers[bindings[start].var])
    while waiting and len(members) < _MOST_BINDINGS:
        index = heapq.heappop(waiting)
        if index in taken or not _joins(bindings[index], match):
            break
        var = bindings[index].var
        members.append(index)
        is_storable = dtype_of(var) in FLOATS and match.matrix(Layout.dense(shape_of(var)), var)
        if not waiting and is_storable:
            closed = len(members)
        waiting = sorted(readers[var].union(waiting))
    return members[:closed], {
        bindings[n].var: match.moves[bindings[n].var] for n in members[:closed]
    }


def _joins(binding: Binding, match: Match) -> bool:
    var, call, op = binding.var, binding.value, static_op(binding.value)
    if op and has(op_name(call), Trait.PERMUTES):
        match.moves[var] = (*match.moves[call.args[0]], call)
        return True
    if not op or not has(op_name(call), Trait.EPILOGUE) or dtype_of(var) not in (*FLOATS, "bool"):
        return False
    inside = [x for x in call.args if x in match.moves]
    moves = match.moves[var] = match.moves[inside[0]]
    if op == "astype" and "bool" in (dtype_of(var), dtype_of(inside[0])):
        return False
    return all(
        match.moves[x] is moves and shape_of(x) == shape_of(var)
        if x in match.moves
        else dtype_of(x) in FLOATS and match.matrix(Layout.dense(shape_of(x)), var)
        for x in call.args
    )
