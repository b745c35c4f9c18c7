"""A network with YOLO11n-seg's layers and sizes, and seeded weights. It detects nothing."""

import numpy as np
import onnx

from models.network import Network, Tensor

_CLASSES, _BINS, _MASKS, _STRIDES = 80, 16, 32, (8, 16, 32)


def yolo11n_seg(size: int = 640, batch: int = 1) -> onnx.ModelProto:
    net = _Yolo()
    images = net.input("images", net.random.random((batch, 3, size, size), np.float32))
    with net.scope("backbone"):
        features = net.backbone(images)
    with net.scope("neck"):
        levels = net.neck(*features)
    with net.scope("head"):
        outputs = {"output0": net.detections(levels), "output1": net.prototypes(levels[0])}
    names = {index: f"class{index}" for index in range(_CLASSES)}
    metadata = {
        "task": "segment",
        "imgsz": [size, size],
        "batch": batch,
        "stride": 32,
        "names": names,
    }
    return net.model(outputs, {key: str(value) for key, value in metadata.items()})


class _Yolo(Network):
    def unit(
        self, x: Tensor, channels: int, size: int = 1, stride: int = 1, groups: int = 1
    ) -> Tensor:
        x = self.conv(x, channels, size, stride, groups)
        return self.op("Mul", x, self.op("Sigmoid", x))

    def join(self, *parts: Tensor, axis: int = 1) -> Tensor:
        return self.op("Concat", *parts, axis=axis)

    def bottleneck(self, x: Tensor, hidden: int) -> Tensor:
        return self.op("Add", x, self.unit(self.unit(x, hidden, 3), x.shape[1], 3))

    def stage(self, x: Tensor, channels: int, hidden: int, is_deep: bool = False) -> Tensor:
        """Both halves of a split meet again in a concat: the shape behind TVM's cycle."""
        kept, worked = self.split(self.unit(x, 2 * hidden), [hidden] * 2)
        if is_deep:
            half = hidden // 2
            path = self.bottleneck(self.bottleneck(self.unit(worked, half), half), half)
            result = self.unit(self.join(path, self.unit(worked, half)), hidden)
        else:
            result = self.bottleneck(worked, hidden // 2)
        return self.unit(self.join(kept, worked, result), channels)

    def pooling_chain(self, x: Tensor) -> Tensor:
        pools = [self.unit(x, 128)]
        for _ in range(3):
            pools.append(self.op("MaxPool", pools[-1], kernel_shape=[5, 5], pads=[2] * 4))
        return self.unit(self.join(*pools), 256)

    def attention(self, x: Tensor) -> Tensor:
        heads = self.op("Reshape", self.conv(x, 256), [0, 2, 128, -1])
        query, key, value = self.split(heads, [32, 32, 64], axis=2)
        scores = self.op("MatMul", self.op("Transpose", query, perm=[0, 1, 3, 2]), key)
        weights = self.op("Softmax", self.op("Mul", scores, 32**-0.5), axis=-1)
        mixed = self.op("MatMul", value, self.op("Transpose", weights, perm=[0, 1, 3, 2]))
        positions = self.conv(self.op("Reshape", value, x.shape), 128, 3, groups=128)
        return self.conv(self.op("Add", self.op("Reshape", mixed, x.shape), positions), 128)

    def attention_stage(self, x: Tensor) -> Tensor:
        kept, x = self.split(self.unit(x, 256), [128, 128])
        x = self.op("Add", x, self.attention(x))
        x = self.op("Add", x, self.conv(self.unit(x, 256), 128))
        return self.unit(self.join(kept, x), 256)

    def backbone(self, images: Tensor) -> list[Tensor]:
        x = self.stage(self.unit(self.unit(images, 16, 3, 2), 32, 3, 2), 64, 16)
        fine = self.stage(self.unit(x, 64, 3, 2), 128, 32)
        middle = self.stage(self.unit(fine, 128, 3, 2), 128, 64, is_deep=True)
        x = self.stage(self.unit(middle, 256, 3, 2), 256, 128, is_deep=True)
        return [fine, middle, self.attention_stage(self.pooling_chain(x))]

    def doubled(self, x: Tensor) -> Tensor:
        rules = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return self.op("Resize", x, None, [1.0, 1.0, 2.0, 2.0], **rules)

    def neck(self, fine: Tensor, middle: Tensor, coarse: Tensor) -> list[Tensor]:
        middle = self.stage(self.join(self.doubled(coarse), middle), 128, 64)
        fine = self.stage(self.join(self.doubled(middle), fine), 64, 32)
        middle = self.stage(self.join(self.unit(fine, 64, 3, 2), middle), 128, 64)
        coarse = self.join(self.unit(middle, 128, 3, 2), coarse)
        return [fine, middle, self.stage(coarse, 256, 128, is_deep=True)]

    def prototypes(self, x: Tensor) -> Tensor:
        x = self.layer("ConvTranspose", self.unit(x, 64, 3), (64, 64, 2, 2), strides=[2, 2])
        return self.unit(self.unit(x, 64, 3), _MASKS)

    def regression(self, x: Tensor, channels: int) -> Tensor:
        return self.conv(self.unit(self.unit(x, channels, 3), channels, 3), channels, spread=1)

    def classification(self, x: Tensor) -> Tensor:
        for _ in range(2):
            x = self.unit(self.unit(x, x.shape[1], 3, groups=x.shape[1]), _CLASSES)
        return self.conv(x, _CLASSES, spread=1)

    def by_anchor(self, maps: list[Tensor]) -> Tensor:
        return self.join(*(self.op("Reshape", x, [0, x.shape[1], -1]) for x in maps), axis=2)

    def detections(self, levels: list[Tensor]) -> Tensor:
        masks = self.by_anchor([self.regression(x, _MASKS) for x in levels])
        maps = [self.join(self.regression(x, 4 * _BINS), self.classification(x)) for x in levels]
        bins, logits = self.split(self.by_anchor(maps), [4 * _BINS, _CLASSES])
        return self.join(self.boxes(bins, levels), self.op("Sigmoid", logits), masks)

    def boxes(self, bins: Tensor, levels: list[Tensor]) -> Tensor:
        sides = self.op("Transpose", self.op("Reshape", bins, [0, 4, _BINS, -1]), perm=[0, 2, 1, 3])
        values = np.arange(_BINS, dtype=np.float32).reshape(1, _BINS, 1, 1)
        expected = self.op("Conv", self.op("Softmax", sides, axis=1), values)
        before, after = self.split(self.op("Reshape", expected, [0, 4, -1]), [2, 2])
        grids = [np.indices(x.shape[2:], np.float32)[::-1].reshape(2, -1) + 0.5 for x in levels]
        anchors = np.concatenate(grids, axis=1)[None]
        strides = np.repeat(np.array(_STRIDES, np.float32), [grid.shape[1] for grid in grids])[None]
        low, high = self.op("Sub", anchors, before), self.op("Add", anchors, after)
        centres = self.op("Div", self.op("Add", low, high), 2.0)
        return self.op("Mul", self.join(centres, self.op("Sub", high, low)), strides)
