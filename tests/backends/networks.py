"""Small random networks that reach the corners of the kernels and of fusion."""

import numpy as np
from hypothesis import strategies as st

from models.network import Network

ACTIVATIONS = ["Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSwish", "Softplus", "Erf", "Elu", "Neg"]
CHANNELS = st.sampled_from([1, 3, 5, 8, 16, 20, 32, 48, 70])


def pair(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


def _weights(net, *shape):
    return net.random.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)


def convolution(draw, net, x):
    inputs = x.shape[1]
    groups = draw(st.sampled_from([1, 1, inputs, 2 if inputs % 2 == 0 else 1]))
    outputs = groups * draw(CHANNELS if groups <= 2 else st.integers(1, 2))
    kernel, dilations, before = draw(pair(1, 4)), draw(pair(1, 2)), draw(pair(0, 2))
    spans = (np.array(kernel) - 1) * dilations + 1
    after = np.maximum(draw(pair(0, 2)), spans - x.shape[2:] - before).tolist()
    window = {"strides": draw(pair(1, 2)), "dilations": dilations, "pads": before + after}
    weights = _weights(net, outputs, inputs // groups, *kernel)
    return net.op("Conv", x, weights, _weights(net, outputs), group=groups, **window)


def pointwise(draw, net, x):
    return net.op("Conv", x, _weights(net, draw(CHANNELS), x.shape[1], 1, 1))


def transposed(draw, net, x):
    groups = draw(st.sampled_from([1, 2 if x.shape[1] % 2 == 0 else 1]))
    kernel, strides = draw(pair(2, 4)), draw(pair(1, 3))
    settings = {
        "strides": strides,
        "dilations": draw(pair(1, 2)),
        "pads": [*draw(pair(0, 1)), 0, 0],
    }
    settings["output_padding"] = [draw(st.integers(0, stride - 1)) for stride in strides]
    weights = _weights(net, x.shape[1], draw(st.sampled_from([3, 16])), *kernel)
    bias = _weights(net, weights.shape[1] * groups)
    return net.op("ConvTranspose", x, weights, bias, group=groups, **settings)


def pooling(draw, net, x):
    window = {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": draw(pair(1, 2))}
    if draw(st.booleans()):
        return net.op("MaxPool", x, **window)
    return net.op("AveragePool", x, count_include_pad=draw(st.integers(0, 1)), **window)


def activation(draw, net, x):
    return net.op(draw(st.sampled_from(ACTIVATIONS)), x)


def residual(draw, net, x):
    branch = net.op("Conv", x, _weights(net, x.shape[1], x.shape[1], 3, 3), pads=[1] * 4)
    return net.op("Add", net.op("Mul", branch, net.op("Sigmoid", branch)), x)


def split_and_join(draw, net, x):
    sizes = [draw(CHANNELS), draw(CHANNELS)]
    kept, worked = net.split(net.op("Conv", x, _weights(net, sum(sizes), x.shape[1], 1, 1)), sizes)
    parts = [kept, worked, residual(draw, net, worked), x, net.op("Abs", kept)]
    return net.op("Concat", *draw(st.lists(st.sampled_from(parts), min_size=2, max_size=4)), axis=1)


def upsample_and_join(draw, net, x):
    doubled = net.op("Resize", x, None, [1.0, 1.0, 2.0, 2.0], mode="nearest")
    return net.op("Concat", doubled, pointwise(draw, net, doubled), axis=draw(st.just(1)))


def squeeze_and_excite(draw, net, x):
    summary = net.op("GlobalAveragePool", x)
    gate = net.op("Conv", summary, _weights(net, x.shape[1], x.shape[1], 1, 1))
    return net.op("Mul", x, net.op("Sigmoid", gate))


def attention(draw, net, x):
    heads = 2 if x.shape[1] % 2 == 0 else 1
    tokens = net.op("Reshape", x, [x.shape[0], heads, x.shape[1] // heads, -1])
    scores = net.op("MatMul", net.op("Transpose", tokens, perm=[0, 1, 3, 2]), tokens)
    weights = net.op("Softmax", net.op("Mul", scores, 0.1))
    mixed = net.op("MatMul", tokens, net.op("Transpose", weights, perm=[0, 1, 3, 2]))
    return net.op("Reshape", mixed, x.shape)


def token_layer(draw, net, x):
    tokens = net.op("Transpose", x, perm=[0, 2, 3, 1])
    width = draw(st.sampled_from([5, 16, 24, 70]))
    tokens = net.op("MatMul", tokens, _weights(net, width, x.shape[1]).T)
    tokens = net.op("LayerNormalization", tokens, *np.ones((2, width), np.float32), epsilon=0.1)
    return net.op("Transpose", tokens, perm=[0, 3, 1, 2])


LAYERS = [convolution, pointwise, transposed, pooling, activation, residual, split_and_join]
LAYERS += [upsample_and_join, squeeze_and_excite, attention, token_layer]


@st.composite
def networks(draw, layers=LAYERS, depth=5):
    net = Network(draw(st.integers(0, 99)))
    shape = (
        draw(st.integers(1, 2)),
        draw(CHANNELS),
        draw(st.integers(2, 7)),
        draw(st.integers(2, 23)),
    )
    x = net.input("x", net.random.standard_normal(shape, np.float32))
    outputs = []
    for layer in draw(st.lists(st.sampled_from(layers), min_size=depth, max_size=depth)):
        is_large = np.prod(x.shape[2:]) > 300
        outputs.append(x := (pooling if is_large else layer)(draw, net, x))
    watched = {"y": x, "inner": outputs[draw(st.integers(0, depth - 2))]}
    return net.model(watched)
