"""A captured CUDA graph as data: only the driver can say which edges it kept programmatic."""

import ctypes
import tempfile
from ctypes import byref, c_size_t, c_ubyte, c_void_p
from pathlib import Path

from benchmarks.gpu.driver import Driver
from benchmarks.gpu.results import Row

_PROGRAMMATIC = 1  # CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC


class _EdgeData(ctypes.Structure):
    _fields_ = (("ports", c_ubyte * 2), ("type", c_ubyte), ("reserved", c_ubyte * 5))


def describe_graph(cuda: Driver, graph: int) -> Row:
    """Each edge is [from, to, is_programmatic]. `dot` is for Graphviz, and names the kernels."""
    count = c_size_t()
    cuda.call("cuGraphGetNodes", graph, None, byref(count))
    nodes = (c_void_p * count.value)()
    if nodes:
        cuda.call("cuGraphGetNodes", graph, nodes, byref(count))
    cuda.call("cuGraphGetEdges_v2", graph, None, None, None, byref(count))
    sources, targets, data = ((kind * count.value)() for kind in (c_void_p, c_void_p, _EdgeData))
    if data:
        cuda.call("cuGraphGetEdges_v2", graph, sources, targets, data, byref(count))
    numbers = {node: number for number, node in enumerate(nodes)}
    edges = [
        [numbers[source], numbers[target], edge.type == _PROGRAMMATIC]
        for source, target, edge in zip(sources, targets, data, strict=True)
    ]
    with tempfile.TemporaryDirectory() as folder:
        cuda.call("cuGraphDebugDotPrint", graph, bytes(file := Path(folder, "graph.dot")), 0)
        return {"nodes": len(nodes), "edges": edges, "dot": file.read_text()}
