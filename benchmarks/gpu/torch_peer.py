"""The static graph under PyTorch and cuDNN: channels last, autotuned, and replayed as one graph."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from harness.artifact.manifest import Manifest
from harness.errors import MachineError
from harness.support.options import Feeds
from harness.tools.verify.runner import Runner

_CASTS = {1: torch.float32, 7: torch.int64, 10: torch.float16}
_FIRST_SETTING = {"Reshape": 1, "Resize": 1, "Slice": 1, "Split": 1}


def _window(settings: dict[str, Any]) -> dict[str, Any]:
    pads = settings.get("pads", [0] * 4)
    if pads[:2] != pads[2:]:
        raise MachineError("the PyTorch peer has no uneven padding")
    return {"stride": settings.get("strides", 1), "padding": pads[:2]}


def _convolve(function: Any) -> Callable[..., Any]:
    return lambda s, *operands: function(
        *operands, **_window(s), dilation=s.get("dilations", 1), groups=s.get("group", 1)
    )


def _slice(_: Any, x: Any, starts: Any, ends: Any, axes: Any, steps: Any = None) -> Any:
    index = [slice(None)] * x.dim()
    for n, axis in enumerate(axes):
        index[axis] = slice(starts[n], ends[n], steps[n] if steps else 1)
    return x[tuple(index)]


_OPS: dict[str, Callable[..., Any]] = {
    "Add": lambda _, a, b: a + b,
    "Cast": lambda s, x: x.to(_CASTS[s["to"]]),
    "Concat": lambda s, *parts: torch.cat(parts, s["axis"]),
    "Conv": _convolve(F.conv2d),
    "ConvTranspose": _convolve(F.conv_transpose2d),
    "Div": lambda _, a, b: a / b,
    "Identity": lambda _, x: x,
    "MatMul": lambda _, a, b: a @ b,
    "MaxPool": lambda s, x: F.max_pool2d(x, s["kernel_shape"], **_window(s)),
    "Mul": lambda _, a, b: a * b,
    "Relu": lambda _, x: F.relu(x),
    "Reshape": lambda _, x, shape: x.reshape([n or x.shape[i] for i, n in enumerate(shape)]),
    "Resize": lambda s, x, _, scales: F.interpolate(
        x, scale_factor=scales[2:], mode=s.get("mode", "nearest")
    ),
    "Sigmoid": lambda _, x: x.sigmoid(),
    "Silu": lambda _, x: F.silu(x),
    "Slice": _slice,
    "Softmax": lambda s, x: x.softmax(s.get("axis", -1)),
    "Split": lambda s, x, sizes: x.split(sizes, s.get("axis", 0)),
    "Sub": lambda _, a, b: a - b,
    "Transpose": lambda s, x: x.permute(s["perm"]),
}


def _with_silu(nodes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The exporter splits it in two, which PyTorch itself would not."""
    readers = Counter(name for node in nodes for name in node["inputs"])
    gates = {n["outputs"][0]: n["inputs"][0] for n in nodes if n["op"] == "Sigmoid"}
    fused = {
        gate: node
        for node in nodes
        if node["op"] == "Mul"
        and gates.get(gate := node["inputs"][1]) == node["inputs"][0]
        and readers[gate] == 1
    }
    return [
        node | {"op": "Silu", "inputs": node["inputs"][:1]} if node["inputs"][-1] in fused else node
        for node in nodes
        if node["outputs"][0] not in fused
    ]


def _channels_last(tensor: Any) -> Any:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def torch_runner(
    nodes: list[dict[str, Any]], weights: Feeds, manifest: Manifest, device: str, name: str
) -> Runner:
    """On the CPU, for a rehearsal, it runs with no graph and is not timed."""
    if lacking := {node["op"] for node in nodes} - _OPS.keys():
        raise MachineError(f"the PyTorch peer has no {', '.join(sorted(lacking))}")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    nodes = _with_silu(nodes)
    arrays = weights | {spec.name: np.zeros(spec.shape, spec.dtype) for spec in manifest.inputs}
    fixed = {
        key: _channels_last(torch.tensor(array, device=device)) for key, array in arrays.items()
    }

    def forward() -> list[Any]:
        values = dict(fixed)
        for node in nodes:
            split = _FIRST_SETTING.get(node["op"], len(node["inputs"]))
            settings = [weights[key].tolist() if key else None for key in node["inputs"][split:]]
            result = _OPS[node["op"]](
                node["settings"], *map(values.get, node["inputs"][:split]), *settings
            )
            values.update(
                zip(node["outputs"], result if node["op"] == "Split" else [result], strict=True)
            )
        return [values[spec.name] for spec in manifest.outputs]

    executor, timer = (forward, None) if device == "cpu" else _as_graph(forward)

    def run(feeds: Feeds) -> list[np.ndarray]:
        for key, array in feeds.items():
            fixed[key].copy_(torch.from_numpy(array))
        return [result.cpu().numpy() for result in executor()]

    return Runner(name, run, timer)


def _as_graph(
    forward: Callable[[], list[Any]],
) -> tuple[Callable[[], list[Any]], Callable[[], float]]:
    warming = torch.cuda.Stream()
    warming.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warming):
        for _ in range(3):
            forward()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = forward()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def executor() -> list[Any]:
        graph.executor()
        return results

    def timer() -> float:
        start.record()
        graph.executor()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop)

    return executor, timer
