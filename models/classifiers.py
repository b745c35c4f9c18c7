"""Image classifiers, with batch norms folded as an exporter leaves them."""

import numpy as np
import onnx

from models.network import Network, Tensor

# MobileNetV3-Large: kernel, expanded channels, output channels, squeeze-excite, stride.
_MOBILE_BLOCKS = (
    *((3, 16, 16, 0, 1), (3, 64, 24, 0, 2), (3, 72, 24, 0, 1), (5, 72, 40, 1, 2)),
    *((5, 120, 40, 1, 1), (5, 120, 40, 1, 1), (3, 240, 80, 0, 2), (3, 200, 80, 0, 1)),
    *((3, 184, 80, 0, 1), (3, 184, 80, 0, 1), (3, 480, 112, 1, 1), (3, 672, 112, 1, 1)),
    *((5, 672, 160, 1, 2), (5, 960, 160, 1, 1), (5, 960, 160, 1, 1)),
)
_FIRST_HARD_SWISH = 6


def _image(net: Network, size: int) -> Tensor:
    return net.input("images", net.random.random((1, 3, size, size), np.float32))


def _head(net: Network, x: Tensor, *widths: int) -> onnx.ModelProto:
    x = net.op("Flatten", net.op("GlobalAveragePool", x))
    for width in widths:
        x = net.op("HardSwish", net.layer("MatMul", x, (x.shape[1], width)))
    return net.model({"logits": net.layer("MatMul", x, (x.shape[1], 1000), spread=3)})


def resnet50(size: int = 224) -> onnx.ModelProto:
    net = Network()
    x = net.op("Relu", net.conv(_image(net, size), 64, 7, 2))
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, count in enumerate((3, 4, 6, 3)):
        for block in range(count):
            width, stride = 64 << stage, 2 if stage and not block else 1
            with net.scope(f"layer{stage + 1}.{block}"):
                branch = net.op("Relu", net.conv(x, width))
                branch = net.conv(net.op("Relu", net.conv(branch, width, 3, stride)), 4 * width)
                x = net.op(
                    "Relu", net.op("Add", branch, x if block else net.conv(x, 4 * width, 1, stride))
                )
    return _head(net, x)


def mobilenet(size: int = 224, width: float = 1.0) -> onnx.ModelProto:
    """Channels are scaled by `width` with no rounding to multiples of 8, so most come out odd."""
    net = Network()

    def scaled(channels: int) -> int:
        return round(channels * width)

    x = net.op("HardSwish", net.conv(_image(net, size), scaled(16), 3, 2))
    for index, (kernel, inner, outer, excites, stride) in enumerate(_MOBILE_BLOCKS):
        activation, wide = "Relu" if index < _FIRST_HARD_SWISH else "HardSwish", scaled(inner)
        with net.scope(f"block{index}"):
            y = x if wide == x.shape[1] else net.op(activation, net.conv(x, wide))
            y = net.op(activation, net.conv(y, wide, kernel, stride, groups=wide))
            if excites:
                gate = net.op("Relu", net.conv(net.op("GlobalAveragePool", y), wide // 4))
                y = net.op("Mul", y, net.op("HardSigmoid", net.conv(gate, wide), alpha=1 / 6))
            y = net.conv(y, scaled(outer))
            x = net.op("Add", x, y) if x.shape == y.shape else y
    return _head(net, net.op("HardSwish", net.conv(x, scaled(960))), 1280)
