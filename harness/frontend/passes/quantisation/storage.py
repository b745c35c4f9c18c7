"""Which tensors are stored narrow, and where they are rounded.

A rounding commutes with whatever only picks or moves elements. So it goes above a Concat, a max
pool or an upsampling, into the layers that make their operands, and those then work on bytes.
"""

from collections.abc import Iterator

import onnx_ir as ir

from harness.frontend.passes.quantisation.layers import takes_narrow
from harness.frontend.passes.quantisation.pairs import (
    FLOAT,
    Parameters,
    builder,
    narrowed,
    narrows,
    parameters_of,
    widens,
)
from harness.ops.graph import Editor, all_nodes
from harness.ops.nodes import attribute, is_used, operands
from harness.ops.registry import Trait, has, op_of


def moved_operands(node: ir.Node) -> range:
    """The positions of the operands whose elements it only picks or moves. Most nodes have none."""
    op = op_of(node)
    if op == "Concat":
        return range(len(node.inputs))
    is_nearest = has(node, Trait.RESIZES) and attribute(node, "mode", "nearest") == "nearest"
    is_nearest &= attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize"
    is_pool = op == "MaxPool" and len(node.outputs) == 1
    return range(is_nearest or is_pool or op in ("Slice", "Split") or has(node, Trait.REARRANGES))


def store_narrow(model: ir.Model, editor: Editor) -> set[ir.Node]:
    """Returns the nodes that round a tensor which is then stored so."""
    nodes = list(all_nodes(model))
    wanted = _wanted(nodes)
    stored = {node for node in nodes if narrows(node) and _is_stored(node, wanted)}
    stored.update(_shortcuts(nodes))
    made: dict[tuple[ir.Value, Parameters, object], ir.Value] = {}

    def narrow(x: ir.Value, user: ir.Node) -> ir.Value | None:
        """`x` as `user` wants it, if that needs no new node."""
        source = x.producer()
        if source and source in wanted and not narrows(source):
            return x
        is_alike = source and widens(source) and parameters_of(source) == wanted[user]
        return source.inputs[0] if source and is_alike else made.get((x, wanted[user], user.graph))

    for node in (node for node in nodes if node in wanted):
        if narrows(node):
            if found := narrow(x := operands(node)[0], node):
                editor.replace(node, [found])
            else:
                made[x, wanted[node], node.graph] = node.outputs[0]
            continue
        for position in moved_operands(node):
            if not (found := narrow(x := operands(node)[position], node)):
                g = builder(node, editor)
                found = made[x, wanted[node], node.graph] = narrowed(g, x, wanted[node])
                stored.update(g.nodes)
            node.replace_input_with(position, found)
        for value in node.outputs:
            value.type = ir.TensorType(wanted[node].dtype)
    return stored


def _wanted(nodes: list[ir.Node]) -> dict[ir.Node, Parameters]:
    """The nodes that need their operands only as rounded with these parameters."""
    wanted: dict[ir.Node, Parameters] = {}
    for node in reversed(nodes):
        if narrows(node):
            if (given := parameters_of(node)) and _is_stored(node, wanted):
                wanted[node] = given
        elif moved_operands(node) and all(
            x.dtype == FLOAT and not x.is_graph_output() for x in node.outputs
        ):
            uses = [use for value in filter(is_used, node.outputs) for use in value.uses()]
            asked = {
                wanted.get(user) if n == 0 or n in moved_operands(user) else None
                for user, n in uses
            }
            if len(asked) == 1 and (given := asked.pop()):
                wanted[node] = given
    return wanted


def _shortcuts(nodes: list[ir.Node]) -> Iterator[ir.Node]:
    """The roundings whose result waits in memory for a later layer's epilogue, as a residual."""
    last_layer: dict[ir.Node | None, int] = {}
    for position, node in enumerate(nodes):
        before = max((last_layer.get(x.producer(), -1) for x in operands(node)), default=-1)
        last_layer[node] = position if has(node, Trait.MATMUL) else before
    for back in filter(widens, nodes):
        there, users = operands(back)[0].producer(), back.outputs[0].consumers()
        if there and narrows(there) and parameters_of(there) and parameters_of(back):
            is_residual = len(users) == 1 and has(users[0], Trait.ELEMENTWISE)
            if is_residual and last_layer[users[0]] > last_layer[there] >= 0:
                yield there


def _is_stored(node: ir.Node, wanted: dict[ir.Node, Parameters]) -> bool:
    """Otherwise its result is only widened again, which the same kernel can do in registers."""
    if op_of(node) == "Cast" or node.outputs[0].is_graph_output():
        return True
    for back in node.outputs[0].consumers():
        if not widens(back):
            return True
        for user, position in back.outputs[0].uses():
            is_passed_on = user in wanted and wanted[user] == parameters_of(back)
            if is_passed_on or (position == 0 and takes_narrow(user)):
                return True
    return False
