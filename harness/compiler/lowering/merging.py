"""Layers that can share a launch: siblings that read one input, and chains of the same pool."""

import math
from collections.abc import Hashable, Sequence

from harness.compiler.dataflow import Expr, ints, is_constant, leaves, shape_of
from harness.compiler.lowering.groups import Group
from harness.compiler.lowering.operators import static_op

_WHOLE_VECTORS, _MOST_MERGED = 8, 4
_LARGEST_POOLED_IMAGE = 4096


def merge_groups(groups: Sequence[Group]) -> list[list[Group]]:
    """A team can run as soon as its first member's input exists."""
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
    return teams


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
