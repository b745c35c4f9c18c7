"""The sizes that rules draw from, and how they choose their operands."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from benchmarks.random_graphs.builder import SAMPLES, Builder, Value, require, rms

# On both sides of: an image's planes (4), vector widths and their triples (4 to 48), 16-byte
# copies (8), a view's channel groups (16), convolution by taps (64) and Winograd's padding (128).
CHANNELS = (
    1,
    2,
    3,
    4,
    5,
    7,
    8,
    11,
    12,
    15,
    16,
    17,
    23,
    24,
    31,
    32,
    33,
    47,
    48,
    63,
    64,
    65,
    80,
    128,
)
# Winograd's patches (4), runs of pixels (10, 14), attention's queries (16), resize bands (64).
SIDES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 13, 15, 16, 17, 20, 21, 29, 33, 65)
# Reduction by a warp (64) or a block (1,024), tiles and chunks of K (96 to 1,536), transposing by
# strips (128), sums in float64 (1,024 and up), rows kept on the stack (4,096), threads (8,192),
# and reductions with a thread for each result (16,384).
LENGTHS = (
    *(63, 64, 65, 96, 97, 127, 128, 129, 193, 255, 256, 257, 384, 385, 513, 770),
    *(1023, 1024, 1031, 1537, 2056, 4096, 4099, 4113, 8192, 16384, 16411),
)
_MOST_INPUT_ELEMENTS = 40_000

Rule = Callable[[Builder], object]
RULES: dict[Rule, float] = {}


def rule(weight: float) -> Callable[[Rule], Rule]:
    """Registers a function that adds a few nodes. It is drawn in proportion to `weight`."""

    def register(function: Rule) -> Rule:
        RULES[function] = weight
        return function

    return register


def new_input(g: Builder, shape: Sequence[int]) -> Value:
    """Each sample has an offset of its own, so that means move with the input too."""
    offsets = g.normal((SAMPLES, *[1] * len(shape)), 0.3)
    return g.input(g.normal((SAMPLES, *shape)) + offsets)


def random_shape(g: Builder, rank: int) -> list[int]:
    while True:
        if rank >= 4:
            shape = [g.pick((1, 1, 1, 2, 3)), g.pick(CHANNELS)]
            shape += [g.pick(SIDES) for _ in range(rank - 2)]
        else:
            shape = [g.pick(g.pick((SIDES, CHANNELS, (1, 2, 3)))) for _ in range(rank)]
            if rank and g.chance(0.5):
                shape[g.pick((-1, -1, 0, rank // 2))] = g.pick(LENGTHS)
        if math.prod(shape) <= _MOST_INPUT_ELEMENTS:
            return shape


def existing(g: Builder, fits: Callable[[Value], object]) -> list[Value]:
    return [x for x in (*g.inputs, *g.results) if fits(x)]


def tensor(g: Builder, ranks: Sequence[int] = (0, 1, 2, 2, 3, 3, 4, 4, 4, 4, 5)) -> Value:
    """Mostly the latest float tensor; otherwise an earlier one, which makes a branch."""
    found = existing(g, lambda x: x.dtype == np.float32 and x.rank in ranks)
    if not found or g.chance(0.06):
        return new_input(g, random_shape(g, g.pick(ranks)))
    return found[-1] if g.chance(0.7) else g.pick(found)


def array(g: Builder, least_rank: int = 1) -> Value:
    return tensor(g, [rank for rank in (1, 2, 2, 3, 3, 4, 4, 4, 5) if rank >= least_rank])


def image(g: Builder) -> Value:
    return tensor(g, [4])


def any_array(g: Builder, least_rank: int = 1) -> Value:
    """Sometimes of integers or booleans."""
    others = existing(g, lambda x: not x.is_float and x.rank >= least_rank)
    return g.pick(others) if others and g.chance(0.25) else array(g, least_rank)


def broadcast_shape(g: Builder, shape: Sequence[int]) -> list[int]:
    """A shape that broadcasts to `shape`."""
    kept = g.pick((0, 0.4, 0.4, 1))
    return [size if g.chance(kept) else 1 for size in shape[g.pick((0, 0, 1, len(shape))) :]]


def partner(g: Builder, x: Value) -> Value:
    """A second float operand for `x`: a shared value, a constant or an input."""

    def broadcasts(y: Value) -> bool:
        pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
        return y is not x and y.dtype == x.dtype and all(a == b or 1 in (a, b) for a, b in pairs)

    found = existing(g, broadcasts)
    if found and g.chance(0.6):
        return g.pick(found)
    shape = broadcast_shape(g, x.shape)
    return new_input(g, shape) if g.chance(0.15) else g.constant(g.normal(shape))


def axis_of(g: Builder, x: Value) -> int:
    """From opset 11 on, it may count from the end."""
    axis = g.pick((x.rank - 1, g.between(0, x.rank - 1)))
    return axis - x.rank if g.opset >= 11 and g.chance(0.4) else axis


def weights(g: Builder, x: Value, shape: Sequence[int], terms: int) -> np.ndarray:
    """Scaled so that a sum of `terms` products with `x` is about 1."""
    require(math.prod(shape) <= 400_000)
    return g.normal(shape, 1 / (math.sqrt(terms) * max(rms(x.samples), 0.01)))


def divisor_of(g: Builder, number: int) -> int:
    return g.pick([n for n in range(1, min(number, 512) + 1) if number % n == 0])
