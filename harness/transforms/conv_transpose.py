"""A transposed convolution as an ordinary one and a shuffle, with no multiplication by zeros.

Output position `q * stride + phase` is a convolution, at `q`, with every stride-th tap from
`phase` on. So each phase becomes a group of output channels.
"""

import math

import numpy as np
from tvm.ir import IRModule
from tvm.relax import op as R

from harness.ops.window import Window
from harness.support.relax.dataflow import Emitter, rewrite_blocks
from harness.support.relax.exprs import Expr, ints, shape_of
from harness.transforms.operators import replacing, window_of


def lower_transposed_convolutions(module: IRModule) -> IRModule:
    rules = dict.fromkeys(("nn.conv2d_transpose", "nn.conv3d_transpose"), _by_phases)
    return rewrite_blocks(module, replacing({**rules}))


def _by_phases(emitter: Emitter, call: Expr) -> Expr:
    x, attrs = call.args[0], call.attrs
    strides, groups, wanted = ints(attrs.strides), int(attrs.groups), shape_of(call)
    rank = len(strides)
    weights = _phase_weights(emitter, call.args[1], window_of(call), groups)
    padding = [taps - 1 for taps in shape_of(weights)[2:]] * 2
    convolve = R.nn.conv2d if rank == 2 else R.nn.conv3d
    phases = emitter.emit(convolve(x, weights, 1, padding, 1, groups))
    size_out = shape_of(phases)[2:]
    result = emitter.reshape(phases, (wanted[0], groups, *strides, wanted[1] // groups, *size_out))
    pairs = [axis for n in range(rank) for axis in (3 + rank + n, 2 + n)]
    result = emitter.permute(result, [0, 1, 2 + rank, *pairs])
    result = emitter.reshape(result, (*wanted[:2], *np.multiply(size_out, strides).tolist()))
    for axis, start in enumerate(ints(attrs.padding)[:rank], start=2):
        lacking = max(start + wanted[axis] - shape_of(result)[axis], 0)
        result = emitter.pad(result, [(0, lacking * (n == axis)) for n in range(rank + 2)])
        result = emitter.slice(result, axis, start, start + wanted[axis])
    return result


def _phase_weights(emitter: Emitter, weights: Expr, window: Window, groups: int) -> Expr:
    """From [in, out / groups, *kernel] to [groups * phases * out / groups, in / groups, *taps]."""
    inputs, outputs, *kernel = shape_of(weights)
    strides, dilations, spans = window.strides, window.dilations, window.spans.tolist()
    rank, unchanged = len(kernel), [(0, 0), (0, 0)]
    spaced = emitter.reshape(weights, (inputs, outputs, *(n for k in kernel for n in (k, 1))))
    gaps = [width for dilation in dilations for width in ((0, 0), (0, dilation - 1))]
    spaced = emitter.pad(spaced, unchanged + gaps)
    spaced = emitter.reshape(spaced, (inputs, outputs, *np.multiply(kernel, dilations).tolist()))
    for axis, span in enumerate(spans, start=2):
        spaced = emitter.slice(spaced, axis, 0, span)
    rounding = [(0, -span % stride) for span, stride in zip(spans, strides, strict=True)]
    taps = [math.ceil(span / stride) for span, stride in zip(spans, strides, strict=True)]
    split = [size for pair in zip(taps, strides, strict=True) for size in pair]
    result = emitter.pad(spaced, unchanged + rounding)
    result = emitter.reshape(result, (groups, inputs // groups, outputs, *split))
    tap_axes, phase_axes = range(3, 3 + 2 * rank, 2), range(4, 3 + 2 * rank, 2)
    for axis in tap_axes:
        result = emitter.flip(result, axis)
    result = emitter.permute(result, [0, *phase_axes, 2, 1, *tap_axes])
    return emitter.reshape(result, (groups * math.prod(strides) * outputs, inputs // groups, *taps))
