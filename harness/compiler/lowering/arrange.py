"""The rewrites that come before fusion, on every target."""

from tvm.ir import IRModule

from harness.compiler.lowering.channels_last import to_channels_last
from harness.compiler.lowering.norms import recognise_layer_norms
from harness.compiler.lowering.transposed import lower_transposed_convolutions


def arrange(module: IRModule) -> IRModule:
    return to_channels_last(lower_transposed_convolutions(recognise_layer_norms(module)))
