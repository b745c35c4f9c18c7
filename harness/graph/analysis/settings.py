"""The inputs of a model that decide a shape or an attribute, rather than being computed on."""

import onnx_ir as ir

from harness.graph.edit import all_nodes, operand, operands

_SETTINGS = {
    "AffineGrid": (1,),
    "BlackmanWindow": (0,),
    "CenterCropPad": (1,),
    "Col2Im": (1, 2),
    "ConstantOfShape": (0,),
    "CumProd": (1,),
    "CumSum": (1,),
    "DFT": (1, 2),
    "Dropout": (1, 2),
    "Expand": (1,),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1, 2, 3, 4),
    "OneHot": (1,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Squeeze": (1,),
    "Tile": (1,),
    "TopK": (1,),
    "Unpack": (1,),
    "Unsqueeze": (1,),
    "Upsample": (1,),
}
# Arithmetic on sizes passes through these. Past any other operator, a setting comes from data.
_ON_SIZES = frozenset(
    "Add Cast Ceil Concat Div Floor Gather Identity Max Min Mul Neg Reshape Slice Squeeze "
    "Sub Unsqueeze".split()
)


def shape_operands(node: ir.Node) -> list[ir.Value]:
    """The operands whose values decide a shape or an attribute."""
    positions = _SETTINGS.get(node.op_type, (1,) * node.op_type.startswith("Reduce"))
    return [value for index in positions if (value := operand(node, index)) is not None]


def deciding_inputs(model: ir.Model) -> set[str]:
    pending = [value for node in all_nodes(model) for value in shape_operands(node)]
    seen: set[ir.Value] = set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if (source := value.producer()) and source.op_type in _ON_SIZES:
                pending += operands(source)
    return {str(value.name) for value in model.graph.inputs if value in seen}
