"""Rules for the operators that rearrange, index and resample."""

import math

import numpy as np

from benchmarks.random_graphs.builder import SAMPLES, Builder, Value, require
from benchmarks.random_graphs.elementwise import activate
from benchmarks.random_graphs.operands import (
    CHANNELS,
    any_array,
    array,
    axis_of,
    divisor_of,
    existing,
    image,
    new_input,
    rule,
)


@rule(5)
def transpose(g: Builder) -> None:
    x = any_array(g, 2)
    g.op("Transpose", x, perm=g.random.permutation(x.rank).tolist())


@rule(5)
def reshape(g: Builder) -> None:
    x = any_array(g)
    shape, axis = list(x.shape), g.between(0, x.rank - 1)
    match g.pick(("split", "merge", "merge", "refactor", "Flatten", "Unsqueeze", "Squeeze")):
        case "split":
            part = divisor_of(g, shape[axis])
            shape[axis : axis + 1] = [part, -1]
        case "merge":
            shape[axis : axis + 2] = [math.prod(shape[axis : axis + 2])]
        case "refactor":
            shape = []
            for _ in range(g.between(0, 3)):
                shape.append(divisor_of(g, x.size // math.prod(shape)))
            shape.append(-1)
        case "Flatten":
            g.op("Flatten", x, axis=axis)
            return
        case op:
            require(x.rank < 5 or op == "Squeeze")
            g.op(op, x, axes=[axis])
            return
    require(len(shape) <= 5)
    g.op("Reshape", x, shape)


@rule(0.5)
def channel_shuffle(g: Builder) -> None:
    x = image(g)
    grouped = g.op("Reshape", x, [x.shape[0], divisor_of(g, x.shape[1]), -1, *x.shape[2:]])
    g.op("Reshape", g.op("Transpose", grouped, perm=[0, 2, 1, 3, 4]), x.shape)


@rule(4)
def strided_slice(g: Builder) -> None:
    x = any_array(g)
    axes = sorted({g.between(0, x.rank - 1) for _ in range(2)})
    starts = [g.between(0, x.shape[axis] // 2) for axis in axes]
    ends = [g.pick((2**31, -1, g.between(x.shape[n] // 2 + 1, x.shape[n]))) for n in axes]
    if g.opset < 10 or g.chance(0.6):
        g.op("Slice", x, starts=starts, ends=ends, axes=axes)
    elif g.chance(0.6):
        g.op("Slice", x, starts, ends, axes, [g.between(1, 3) for _ in axes])
    else:
        steps = [-g.between(1, 2) for _ in axes]
        g.op("Slice", x, [-1 - start for start in starts], [-(2**31)] * len(axes), axes, steps)


@rule(3)
def split(g: Builder) -> None:
    x = any_array(g)
    axis = axis_of(g, x)
    size = x.shape[axis]
    cuts = sorted({g.pick((size // 2, g.between(1, size - 1))) for _ in range(g.between(1, 2))})
    sizes = np.diff([0, *cuts, size]).tolist()
    parts = g.ops("Split", [x], len(sizes), axis=axis, split=sizes)
    if g.chance(0.5) and x.is_float:
        g.op("Concat", *parts, activate(g, parts[-1]), axis=axis)


@rule(6)
def concat(g: Builder) -> None:
    x = any_array(g)
    axis = 1 if x.rank == 4 and g.chance(0.6) else axis_of(g, x)

    def others(y: Value) -> list[int]:
        return np.delete(y.shape, axis).tolist()

    found = existing(g, lambda y: (y.dtype, y.rank) == (x.dtype, x.rank) and others(y) == others(x))
    parts = [x, *(g.pick(found) for _ in range(g.between(1, 3)))]
    if x.is_float and g.chance(0.15):
        parts.append(g.constant(g.normal(x.shape)))
    g.op("Concat", *(parts[n] for n in g.random.permutation(len(parts))), axis=axis)


@rule(2)
def pad(g: Builder) -> None:
    x, mode = array(g), g.pick(("constant", "constant", "reflect", "edge", "wrap"))
    require(mode != "wrap" or g.opset >= 19)
    least = -1 if mode == "constant" and g.chance(0.2) else 0
    pads = [g.between(least, min(3, size - 1)) * g.chance(0.5) for size in x.shape * 2]
    value = {"constant_value": 1.5} if mode == "constant" and g.chance(0.4) else {}
    g.op("Pad", x, pads=pads, mode=mode, **value)


@rule(1.5)
def repeat(g: Builder) -> None:
    x = any_array(g)
    if g.chance(0.5):
        g.op("Tile", x, [g.pick((1, 1, 2, 3)) for _ in x.shape])
    else:
        g.op("Expand", x, [g.pick((2, 5, 16)) if size == 1 else 1 for size in x.shape])


@rule(1)
def rearrange(g: Builder) -> None:
    match op := g.pick(("DepthToSpace", "SpaceToDepth", "Trilu", "Identity", "Dropout")):
        case "DepthToSpace":
            g.op(op, image(g), blocksize=2, mode=g.pick(("DCR", "CRD")))
        case "SpaceToDepth":
            g.op(op, image(g), blocksize=g.between(2, 3))
        case "Trilu":
            g.op(op, array(g, 2), g.between(-2, 2), upper=g.between(0, 1))
        case _:
            g.op(op, array(g))


@rule(3)
def resize(g: Builder) -> None:
    x = image(g)
    require(g.opset >= 11)
    nothing = np.zeros(0, np.float32)
    if g.chance(0.4):
        scales = [1.0, 1.0, *g.pick(([2.0, 2.0], [2.0, 2.0], [1.0, 2.0], [3.0, 2.0]))]
        nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        larger = g.op("Resize", x, nothing, scales, **nearest)
        if g.chance(0.6):
            g.op("Concat", larger, new_input(g, larger.shape), axis=1)
        return
    sizes = [max(2, int(size * g.pick((0.5, 0.75, 1.5, 2, 4)))) for size in x.shape[2:]]
    transform = g.pick(("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"))
    mode = {
        "mode": g.pick(("linear", "linear", "cubic")),
        "coordinate_transformation_mode": transform,
    }
    unused = [nothing if g.opset < 13 else None] * 2
    g.op("Resize", x, *unused, [*x.shape[:2], *sizes], **mode)


@rule(0.4)
def grid_sample(g: Builder) -> None:
    x = image(g)
    grid = g.op("Tanh", new_input(g, (x.shape[0], g.between(1, 9), g.between(1, 9), 2)))
    padding = g.pick(("zeros", "border", "reflection"))
    g.op("GridSample", x, grid, align_corners=g.between(0, 1), padding_mode=padding)


def _indices(g: Builder, samples: np.ndarray) -> Value:
    return g.input(samples) if g.chance(0.5) else g.constant(samples[0])


def _in_range(g: Builder, size: int, shape: list[int]) -> np.ndarray:
    dtype = g.pick((np.int64, np.int32))
    return g.random.integers(-size * (g.opset >= 11), size, (SAMPLES, *shape), dtype)


@rule(3)
def gather(g: Builder) -> None:
    x = any_array(g)
    axis = axis_of(g, x)
    match op := g.pick(("Gather", "Gather", "GatherElements", "GatherND")):
        case "Gather":
            shape = g.pick(([], [g.pick(CHANNELS)], [2, 3] if x.rank < 5 else [1]))
            g.op(op, x, _indices(g, _in_range(g, x.shape[axis], shape)), axis=axis)
        case "GatherElements":
            shape = list(x.shape)
            shape[axis] = g.between(1, 9)
            g.op(op, x, _indices(g, _in_range(g, x.shape[axis], shape)), axis=axis)
        case _:
            rows = [g.between(1, 9)]
            columns = [_in_range(g, size, rows) for size in x.shape[: g.between(1, x.rank)]]
            g.op(op, x, _indices(g, np.stack(columns, -1).astype(np.int64)))


@rule(1)
def embedding(g: Builder) -> None:
    words = g.pick((2, 100, 1000))
    tokens = g.input(_in_range(g, words, [g.between(1, 2), g.pick(CHANNELS)]))
    if g.chance(0.8):
        g.op("Gather", g.normal((words, g.pick(CHANNELS))), tokens)
    else:
        g.op("OneHot", tokens, words, [0.0, 1.0], axis=g.pick((-1, 1)))


@rule(1)
def scatter(g: Builder) -> None:
    """Indices repeat only with a reduction: otherwise ONNX leaves the result open."""
    x, is_nd = array(g), g.chance(0.4)
    axis = 0 if is_nd else axis_of(g, x)
    shape = list(x.shape)
    shape[axis] = g.between(1, min(shape[axis], 8))
    reduction = {"reduction": g.pick(("add", "mul", "max", "min"))} if g.chance(0.4) else {}
    lines = (SAMPLES, x.shape[0], 1) if is_nd else (SAMPLES, *x.shape)
    along = 1 + axis % x.rank
    indices = np.argsort(g.normal(lines), along).take(range(shape[axis]), along)
    operands = x, _indices(g, indices // 2 if reduction else indices), new_input(g, shape)
    if is_nd:
        g.op("ScatterND", *operands, **reduction)
    else:
        g.op("ScatterElements", *operands, axis=axis, **reduction)
