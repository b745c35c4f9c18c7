"""Layers that can share a launch: siblings on one input, chains of the same pool, and attention."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from harness.compiler.dataflow import Expr, ints, is_constant, leaves, shape_of
from harness.compiler.lowering.groups import Group, Readers
from harness.compiler.lowering.operators import static_op

_WHOLE_VECTORS, _MOST_MERGED = 8, 4
_LARGEST_POOLED_IMAGE = 4096
_LEAST_QUERIES = 16


@dataclass(frozen=True)
class Team:
    """Only the results of the groups that are `kept` are stored."""

    groups: list[Group]
    kept: list[Group]


TeamFinder = Callable[[Sequence[Group], Readers], list[Team]]


def attention_chains(groups: Sequence[Group], readers: Readers) -> list[Team]:
    free, teams = {group.result: group for group in groups}, []

    def feeding(group: Group, op: str) -> Group | None:
        """The group that only this one's core reads, if its rows stay as they were computed."""
        x, *others = group.bindings[0].value.args
        source = free.get(x)
        if source is None or len(readers[x]) > 1 or any(x.same_as(other) for other in others):
            return None
        core, moves = source.bindings[0].value, map(static_op, source.moves[x])
        is_plain = "permute_dims" not in moves and shape_of(core)[-2:] == shape_of(x)[-2:]
        return source if is_plain and static_op(core) == op else None

    for mixing in filter(_is_product_by_head, groups):
        softmax = feeding(mixing, "nn.softmax")
        scoring = softmax and feeding(softmax, "matmul")
        if softmax and scoring and _is_product_by_head(scoring):
            chain = [free.pop(group.result) for group in (scoring, softmax, mixing)]
            teams.append(Team(chain, [mixing]))
    return teams + [Team([group], [group]) for group in free.values()]


def _is_product_by_head(group: Group) -> bool:
    call = group.bindings[0].value
    if static_op(call) != "matmul" or is_constant(call.args[1]):
        return False
    heads = {math.prod(shape_of(x)[:-2]) for x in (call, *call.args)}
    return len(heads) == 1 and shape_of(call)[-2] >= _LEAST_QUERIES


def siblings_and_pools(groups: Sequence[Group], readers: Readers) -> list[Team]:
    """These can run as soon as their first member's input exists."""
    teams: list[list[Group]] = []
    open_teams: dict[Hashable, list[Group]] = {}
    for group in groups:
        call = group.bindings[0].value
        sibling, pool = _sibling_settings(group), _pool_settings(group)
        team = open_teams.pop((call.args[0], sibling or pool), None) if sibling or pool else None
        if team is None or len(team) == _MOST_MERGED:
            teams.append(team := [])
        team.append(group)
        open_teams[group.result if pool else call.args[0], sibling or pool] = team
    return [Team(team, team) for team in teams]


def _window(call: Expr) -> Hashable:
    return ints(call.attrs.strides), ints(call.attrs.padding), ints(call.attrs.dilation)


def _sibling_settings(group: Group) -> Hashable:
    call = group.bindings[0].value
    outside = [x for b in group.bindings[1:] for x in leaves(b.value) if x not in group.moves]
    if shape_of(call)[-1] % _WHOLE_VECTORS or not all(map(is_constant, [*call.args[1:], *outside])):
        return None
    if static_op(call) == "matmul" and len(shape_of(call.args[1])) == 2:
        return "matmul"
    if static_op(call) == "nn.conv2d" and call.attrs.groups == 1:
        return "conv", shape_of(call.args[1])[:2], _window(call)
    return None


def _pool_settings(group: Group) -> Hashable:
    call = group.bindings[0].value
    if static_op(call) != "nn.max_pool2d" or group.bindings[1:]:
        return None
    keeps_size = shape_of(call) == shape_of(call.args[0]) and set(ints(call.attrs.strides)) == {1}
    fits = keeps_size and math.prod(shape_of(call)[1:3]) <= _LARGEST_POOLED_IMAGE
    return ("pool", ints(call.attrs.pool_size), _window(call)) if fits else None
