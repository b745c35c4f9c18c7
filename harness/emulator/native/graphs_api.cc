// Stands in for libcuda's stream capture and graphs.
#include <fstream>
#include <set>

#include "api.h"

#undef cuStreamUpdateCaptureDependencies  // The runtime asks for the version that CUDA 12 has too.

using emulator::device;
using emulator::driver_call;
using emulator::Graph;

namespace {

// A node's handle is its position in the graph, plus one.
CUgraphNode node_handle(size_t position) { return reinterpret_cast<CUgraphNode>(position + 1); }

struct Edge {
  size_t from, to;
  bool is_programmatic;
};

std::vector<Edge> edges_of(const Graph& graph) {
  std::vector<Edge> edges;
  for (size_t to = 0; to < graph.size(); ++to) {
    const auto& earlier = graph[to].prerequisites;
    for (size_t from : std::set<size_t>(earlier.begin(), earlier.end())) {
      edges.push_back({from, to, graph[to].work.starts_early && graph[from].work.is_kernel});
    }
  }
  return edges;
}

}  // namespace

extern "C" {

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  return driver_call([&] { device().begin_capture(device().stream(stream)); });
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return driver_call([&] {
    *status = device().stream(stream).capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                              : CU_STREAM_CAPTURE_STATUS_NONE;
  });
}
CUresult cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t*,
                                CUgraph*, const CUgraphNode** nodes, const CUgraphEdgeData**,
                                size_t* count) {
  static thread_local std::vector<CUgraphNode> frontier;
  return driver_call([&] {
    cuStreamIsCapturing(handle, status);
    frontier.clear();
    for (const auto& task : device().stream(handle).tail) {
      frontier.push_back(node_handle(task->captured_as));
    }
    *nodes = frontier.data();
    *count = *status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? frontier.size() : 0;
  });
}
CUresult cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t*,
                                   CUgraph*, const CUgraphNode** nodes, size_t* count) {
  return cuStreamGetCaptureInfo(handle, status, nullptr, nullptr, nodes, nullptr, count);
}
CUresult cuStreamUpdateCaptureDependencies(CUstream handle, CUgraphNode* nodes, size_t count,
                                           unsigned flags) {
  return driver_call([&] {
    auto& stream = device().stream(handle);
    if (!stream.capture) return device().fail("new dependencies outside a capture");
    if (flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES) stream.tail.clear();
    for (size_t index = 0; index < count; ++index) {
      stream.tail.push_back(std::make_shared<emulator::Task>());
      stream.tail.back()->captured_as = reinterpret_cast<size_t>(nodes[index]) - 1;
    }
  });
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return driver_call(
      [&] { *graph = reinterpret_cast<CUgraph>(device().end_capture(device().stream(stream))); });
}
CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  const size_t size = reinterpret_cast<Graph*>(graph)->size();
  for (size_t index = 0; nodes && index < *count; ++index) {
    nodes[index] = index < size ? node_handle(index) : nullptr;
  }
  *count = nodes ? std::min(*count, size) : size;
  return CUDA_SUCCESS;
}
CUresult cuGraphGetEdges(CUgraph graph, CUgraphNode* from, CUgraphNode* to, CUgraphEdgeData* data,
                         size_t* count) {
  const auto edges = edges_of(*reinterpret_cast<Graph*>(graph));
  if (!from != !to || (data && !from)) return CUDA_ERROR_INVALID_VALUE;
  *count = from ? std::min(*count, edges.size()) : edges.size();
  for (size_t index = 0; from && index < *count; ++index) {
    from[index] = node_handle(edges[index].from);
    to[index] = node_handle(edges[index].to);
    if (data) data[index] = {};
    if (!edges[index].is_programmatic) continue;
    if (!data) return CUDA_ERROR_LOSSY_QUERY;
    data[index].from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
    data[index].type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
  }
  return CUDA_SUCCESS;
}
CUresult cuGraphDebugDotPrint(CUgraph handle, const char* path, unsigned) {
  const Graph& graph = *reinterpret_cast<Graph*>(handle);
  std::ofstream file(path);
  file << "digraph dot {\n";
  for (size_t node = 0; node < graph.size(); ++node) {
    file << "node_" << node << " [label=\"" << node << ' ' << graph[node].work.name << "\"];\n";
  }
  for (const Edge& edge : edges_of(graph)) {
    file << "node_" << edge.from << " -> node_" << edge.to
         << (edge.is_programmatic ? " [label=\"programmatic\"];\n" : ";\n");
  }
  file << "}\n" << std::flush;
  return file ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* ready, CUgraph graph, unsigned long long) {
  return driver_call(
      [&] { *ready = reinterpret_cast<CUgraphExec>(new Graph(*reinterpret_cast<Graph*>(graph))); });
}
CUresult cuGraphLaunch(CUgraphExec ready, CUstream stream) {
  return driver_call([&] {
    ++device().statistics.graph_launches;
    device().enqueue(device().stream(stream), *reinterpret_cast<Graph*>(ready));
  });
}
CUresult cuGraphDestroy(CUgraph graph) {
  return driver_call([&] { delete reinterpret_cast<Graph*>(graph); });
}
CUresult cuGraphExecDestroy(CUgraphExec ready) {
  return driver_call([&] { delete reinterpret_cast<Graph*>(ready); });
}

}  // extern "C"
