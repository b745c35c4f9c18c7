"""Softmax and layer normalisation, a row at a time."""

import math
from collections.abc import Callable
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from harness.backends.cpu.scratch import local
from harness.backends.cpu.target import Cpu
from harness.backends.cpu.vectors import Vectors
from harness.transforms.fused_op import FusedOp, Kernel, Normalise
from harness.transforms.tir import KernelWriter, loop

_LONGEST_KEPT_ROW, _LONGEST_NARROW_SUM, _LEAST_EXPONENT = 4096, 256, -87


def rows_kernel(fused: FusedOp, cpu: Cpu) -> Kernel:
    anchor = fused.anchor
    assert isinstance(anchor, Normalise)
    name = "softmax" if anchor.epsilon is None else "layer_norm"
    writer = KernelWriter.for_fused_ops(name, [fused], anchor.x.base)
    with writer.body(), T.parallel(0, fused.shape[0]) as row:
        normalise_row(writer, fused, cpu, row)
    return writer.kernel()


def normalise_row(writer: KernelWriter, fused: FusedOp, cpu: Cpu, row: Any) -> None:
    anchor, length = fused.anchor, fused.shape[1]
    assert isinstance(anchor, Normalise)
    vectors = Vectors.covering(length, cpu.lanes)

    def read(at: Any) -> Any:
        return vectors.read(writer, anchor.x, row, at)

    if anchor.epsilon is None:
        peak = _reduce(vectors, read, is_max=True)
        term, total = _summed_once(
            vectors, lambda at: _normal_exp(vectors, read(at) - vectors.splat(peak))
        )
        scale = T.bind(1 / total)
    else:
        mean = T.bind(_reduce(vectors, read) / length)

        def term(at: Any) -> Any:
            return T.bind(read(at) - vectors.splat(mean))

        variance = _reduce(vectors, lambda at: (centred := term(at)) * centred) / length
        scale = T.bind(1 / T.sqrt(variance + anchor.epsilon))
    with loop(0, vectors.count) as vector:
        at = vectors.start(vector)
        vectors.finish(writer, fused, term(at) * vectors.splat(scale), row, at)


def _normal_exp(vectors: Vectors, x: Any) -> Any:
    """Zero in place of a denormal, which a masked score would spend a hundred cycles on."""
    x, least = T.bind(x), vectors.splat(_LEAST_EXPONENT)
    power = T.bind(T.exp(tirx.Select(x < least, least, x)))
    return tirx.Select(x < least, vectors.splat(0), power)


def _summed_once(vectors: Vectors, term: Callable[[Any], Any]) -> tuple[Callable[[Any], Any], Any]:
    """The sum of costly terms, and a way to get them again: from the stack, where they fit."""
    if vectors.channels > _LONGEST_KEPT_ROW:
        return term, _reduce(vectors, term)
    kept = local(vectors.channels)

    def keep(at: Any) -> Any:
        value = T.bind(term(at))
        T.buffer_store(kept, value, vectors.span(at))
        return value

    return lambda at: vectors.load(kept, at), _reduce(vectors, keep)


def _reduce(vectors: Vectors, term: Callable[[Any], Any], is_max: bool = False) -> Any:
    lanes, (whole, rest) = vectors.lanes, divmod(vectors.channels, vectors.lanes)
    combine, neutral = (tirx.Max, -math.inf) if is_max else (tirx.Add, 0)
    # A long float32 sum would lose three digits.
    dtype = "float64" if not is_max and whole > _LONGEST_NARROW_SUM else "float32"
    total = local(lanes, dtype)

    def include(value: Any) -> None:
        so_far = tirx.BufferLoad(total, vectors.span(0))
        T.buffer_store(total, combine(so_far, vectors.cast(value, dtype)), vectors.span(0))

    T.buffer_store(total, vectors.cast(vectors.splat(neutral), dtype), vectors.span(0))
    with loop(0, whole) as vector:
        include(term(vector * lanes))
    if rest:
        # The last vector overlaps the one before it, so only its end counts.
        both = [term(vectors.channels - lanes), vectors.splat(neutral)]
        include(tirx.Shuffle(both, list(range(lanes - rest, 2 * lanes - rest))))
    folded = T.bind(vectors.load(total, 0))
    while lanes > 1:
        lanes //= 2
        halves = (tirx.Shuffle([folded], list(range(n, n + lanes))) for n in (0, lanes))
        folded = T.bind(combine(*halves))
    return folded
