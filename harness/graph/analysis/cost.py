"""How much arithmetic a node does."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from harness.graph.edit import static_shape
from harness.options import Shape

MAC_OPS = frozenset(
    "Conv ConvInteger QLinearConv DeformConv ConvTranspose MatMul MatMulInteger QLinearMatMul Gemm "
    "Einsum LSTM GRU RNN".split()
)
_MOVES = frozenset(
    "Cast Compress Concat ConstantOfShape DepthToSpace Expand Flatten Gather GatherElements "
    "GatherND Identity Pad Range Reshape ScatterElements ScatterND Slice SpaceToDepth Split "
    "Squeeze Tile Transpose Unsqueeze".split()
)
# Operations for each element, where that is not one. A function such as exp counts as one.
_PER_ELEMENT = {"Softmax": 5, "LogSoftmax": 5, "BatchNormalization": 2, "RoiAlign": 8}
_PER_ELEMENT |= dict.fromkeys(
    (f"{kind}Normalization" for kind in ("Layer", "Instance", "Group")), 7
)


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: given.value for name, given in node.attributes.items()}


def macs(node: ir.Node) -> int:
    """Multiply-accumulates of a convolution, product or recurrence on static shapes, or 0."""
    inputs, result = list(map(static_shape, node.inputs)), static_shape(node.outputs[0])
    return macs_of(node.op_type, inputs, result, attributes_of(node))


def macs_of(
    op: str, inputs: Sequence[Shape | None], result: Shape | None, settings: Mapping[str, Any]
) -> int:
    data, weight, recurrence = (*inputs, None, None, None)[:3]
    if op not in MAC_OPS or data is None or weight is None:
        return 0
    if op in ("LSTM", "GRU", "RNN"):
        return math.prod(data[:2]) * (math.prod(weight) + math.prod(recurrence or [0]))
    if result is None:
        return 0
    match op:
        case "ConvTranspose":
            return math.prod(data) * math.prod(weight[1:])
        case "MatMul" | "MatMulInteger" | "QLinearMatMul":
            return math.prod(result) * data[-1]
        case "Gemm":
            return math.prod(result) * data[0 if settings.get("transA") else 1]
        case "Einsum":
            return math.prod(result) * _summed_size(settings["equation"], inputs)
    kernel = inputs[3] if op == "QLinearConv" else weight
    return math.prod(result) * math.prod((kernel or ())[1:])


def _summed_size(equation: str, inputs: Sequence[Shape | None]) -> int:
    terms, arrow, kept = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for term, shape in zip(terms.split(","), inputs, strict=True):
        head, _, tail = term.partition("...")
        sizes |= dict(zip(head, shape or (), strict=False))
        sizes |= dict(zip(tail[::-1], (shape or ())[::-1], strict=False))
    return math.prod(
        n for c, n in sizes.items() if (c not in kept if arrow else terms.count(c) > 1)
    )


def other_flops_of(
    op: str, inputs: Sequence[Shape], outputs: Sequence[Shape], settings: Mapping[str, Any]
) -> int:
    """All but the multiply-accumulates. Moving data is none."""
    size = math.prod(outputs[0])
    if op in _MOVES or (
        op in ("Resize", "Upsample") and settings.get("mode", "nearest") == "nearest"
    ):
        return 0
    if op in MAC_OPS:
        return size * (op in ("Conv", "ConvTranspose", "Gemm") and len(inputs) > 2)
    if op.startswith(("Reduce", "Global", "Arg")) or op in ("TopK", "NonZero"):
        return math.prod(inputs[0])
    return size * math.prod(settings.get("kernel_shape", ())) * _PER_ELEMENT.get(op, 1)


def flops(node: ir.Node) -> int:
    """Two for each multiply-accumulate, or else one for each element produced."""
    shapes = [shape for value in node.outputs if (shape := static_shape(value)) is not None]
    return 2 * macs(node) or sum(map(math.prod, shapes))
