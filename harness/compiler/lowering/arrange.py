"""The rewrites that come before fusion, on every target."""

from tvm.ir import IRModule

from harness.compiler.dataflow import rewrite_blocks
from harness.compiler.lowering.channels_last import to_channels_last
from harness.compiler.lowering.norms import recognise_layer_norms, spelled_out
from harness.compiler.lowering.operators import replacing
from harness.compiler.lowering.transposed import lower_transposed_convolutions
from harness.compiler.lowering.volumes import by_planes


def arrange(module: IRModule) -> IRModule:
    module = rewrite_blocks(module, replacing({"nn.instance_norm": spelled_out}))
    module = lower_transposed_convolutions(recognise_layer_norms(module))
    return to_channels_last(rewrite_blocks(module, replacing({"nn.conv3d": by_planes})))
