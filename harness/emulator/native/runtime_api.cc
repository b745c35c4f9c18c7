// Stands in for libcudart, as far as TVM and our runtime use it.
#include <cuda_runtime_api.h>

#include <cstring>
#include <fstream>
#include <set>

#include "device.h"

using emulator::Context;
using emulator::device;
using emulator::Event;
using emulator::Footprint;
using emulator::Graph;
using emulator::Work;

namespace {

thread_local int current_device = 0;
Context* host_function_context = nullptr;

void mark(Context& context, Footprint::Use use, const void* address, size_t size) {
  context.footprint.mark(use, reinterpret_cast<uint64_t>(address), size);
}

template <class Action>
cudaError_t checked(Action action) {
  const std::lock_guard<std::recursive_mutex> lock(device().mutex);
  action();
  return device().fault.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}

// TVM ends the process when a release fails, which would hide the fault behind it.
template <class Action>
cudaError_t releasing(Action action) {
  checked(action);
  return cudaSuccess;
}

cudaError_t unsupported(const char* name) {
  return checked([&] { device().fail(std::string(name) + " is not emulated"); });
}

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

// A node's handle is its position in the graph, plus one.
cudaGraphNode_t node_handle(size_t position) {
  return reinterpret_cast<cudaGraphNode_t>(position + 1);
}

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

void copy(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t handle) {
  const bool reads_device = kind != cudaMemcpyHostToDevice;
  const bool writes_device = kind != cudaMemcpyDeviceToHost;
  if ((reads_device && !device().holds(from, size, true)) ||
      (writes_device && !device().holds(to, size, true))) {
    return device().fail("a copy reaches outside the device's memory");
  }
  auto& stream = device().stream(handle);
  const auto action = [=, is_captured = bool(stream.capture)](Context& context) {
    std::memcpy(to, from, size);
    if (!is_captured) return;  // Only a graph's nodes are compared, and weights are large.
    mark(context, Footprint::kRead, from, size);
    mark(context, Footprint::kWrite, to, size);
  };
  device().enqueue(stream, Work{"a copy", action});
  const bool is_pageable = (!reads_device && !device().holds(from, size, false)) ||
                           (!writes_device && !device().holds(to, size, false));
  if (is_pageable && !device().forbid_in_capture("a copy of pageable memory")) {
    device().finish(stream.tail);
  }
}

}  // namespace

extern "C" {

const char* emulator_fault() { return device().fault.c_str(); }
void emulator_fail(const char* message) { device().fail(message); }
void emulator_set_device_count(int count) { device().count = count; }
const emulator::Statistics* emulator_statistics() { return &device().statistics; }
// A host function, which stands in for an engine, says what it reads and writes.
void emulator_touch(const void* address, size_t size, bool is_write) {
  mark(*host_function_context, is_write ? Footprint::kWrite : Footprint::kRead, address, size);
}
bool emulator_holds(const void* address, size_t size) {
  const std::lock_guard<std::recursive_mutex> lock(device().mutex);
  return device().holds(address, size, true);
}

const char* cudaGetErrorName(cudaError_t) { return emulator_fault(); }
const char* cudaGetErrorString(cudaError_t) { return emulator_fault(); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= device().count) return cudaErrorInvalidDevice;
  return current_device = index, cudaSuccess;
}
cudaError_t cudaGetDevice(int* index) { return *index = current_device, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { return *count = device().count, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int*, cudaDeviceAttr, int) { return unsupported(__func__); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp*, int) { return unsupported(__func__); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = 0, cudaSuccess; }
cudaError_t cudaMemcpyPeerAsync(void*, int, const void*, int, size_t, cudaStream_t) {
  return unsupported(__func__);
}

cudaError_t cudaMalloc(void** address, size_t size) {
  return checked([&] { *address = device().allocate(size, true); });
}
cudaError_t cudaMallocHost(void** address, size_t size) {
  return checked([&] { *address = device().allocate(size, false); });
}
cudaError_t cudaFree(void* address) {
  return releasing([&] { device().release(address); });
}
cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return checked([&] {
    if (size) copy(to, from, size, kind, stream);
  });
}
cudaError_t cudaMemsetAsync(void* address, int value, size_t size, cudaStream_t stream) {
  return checked([&] {
    if (!size) return;
    if (!device().holds(address, size, true)) return device().fail("a fill outside the device");
    const auto action = [=](Context& context) {
      std::memset(address, value, size);
      mark(context, Footprint::kWrite, address, size);
    };
    device().enqueue(device().stream(stream), Work{"a fill", action});
  });
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  const auto action = [=](Context& context) {
    host_function_context = &context;
    function(data);
    host_function_context = nullptr;
  };
  return checked([&] { device().enqueue(device().stream(stream), Work{"an engine", action}); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return checked([&] { *stream = reinterpret_cast<cudaStream_t>(device().create_stream()); });
}
cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return releasing([&] { device().destroy_stream(&device().stream(stream)); });
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return checked([&] {
    ++device().statistics.synchronisations;
    if (!device().forbid_in_capture("a sync")) device().finish(device().stream(stream).tail);
  });
}
cudaError_t cudaDeviceSynchronize() {
  return checked([&] {
    ++device().statistics.synchronisations;
    if (!device().forbid_in_capture("a sync")) device().finish_everything();
  });
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return checked([&] { device().wait_for(device().stream(stream), event_of(event)); });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return checked([&] { *event = reinterpret_cast<cudaEvent_t>(new Event); });
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return releasing([&] { delete &event_of(event); });
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  return checked([&] {
    const auto& stream = device().stream(handle);
    event_of(event) = Event{stream.tail, stream.capture};
  });
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return checked([&] {
    if (!device().forbid_in_capture("a sync")) device().finish(event_of(event).tail);
  });
}
// An emulated time says nothing of a GPU's, so there is none.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  return checked([&] { *milliseconds = __builtin_nanf(""); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  return checked([&] { device().begin_capture(device().stream(stream)); });
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return checked([&] {
    *status = device().stream(stream).capture ? cudaStreamCaptureStatusActive
                                              : cudaStreamCaptureStatusNone;
  });
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*,
                                     const cudaGraphNode_t** nodes, const cudaGraphEdgeData**,
                                     size_t* count) {
  static thread_local std::vector<cudaGraphNode_t> frontier;
  return checked([&] {
    cudaStreamIsCapturing(handle, status);
    frontier.clear();
    for (const auto& task : device().stream(handle).tail) {
      frontier.push_back(node_handle(task->captured_as));
    }
    *nodes = frontier.data();
    *count = frontier.size();
  });
}
cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t handle, cudaGraphNode_t* nodes,
                                                const cudaGraphEdgeData*, size_t count,
                                                unsigned flags) {
  return checked([&] {
    auto& stream = device().stream(handle);
    if (!stream.capture) return device().fail("new dependencies outside a capture");
    if (flags == cudaStreamSetCaptureDependencies) stream.tail.clear();
    for (size_t index = 0; index < count; ++index) {
      stream.tail.push_back(std::make_shared<emulator::Task>());
      stream.tail.back()->captured_as = reinterpret_cast<size_t>(nodes[index]) - 1;
    }
  });
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return checked([&] {
    *graph = reinterpret_cast<cudaGraph_t>(device().end_capture(device().stream(stream)));
  });
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  const size_t size = reinterpret_cast<Graph*>(graph)->size();
  for (size_t index = 0; nodes && index < *count; ++index) {
    nodes[index] = index < size ? node_handle(index) : nullptr;
  }
  *count = nodes ? std::min(*count, size) : size;
  return cudaSuccess;
}
cudaError_t cudaGraphGetEdges(cudaGraph_t graph, cudaGraphNode_t* from, cudaGraphNode_t* to,
                              cudaGraphEdgeData* data, size_t* count) {
  const auto edges = edges_of(*reinterpret_cast<Graph*>(graph));
  if (!from != !to || (data && !from)) return cudaErrorInvalidValue;
  *count = from ? std::min(*count, edges.size()) : edges.size();
  for (size_t index = 0; from && index < *count; ++index) {
    from[index] = node_handle(edges[index].from);
    to[index] = node_handle(edges[index].to);
    if (data) data[index] = {};
    if (!edges[index].is_programmatic) continue;
    if (!data) return cudaErrorLossyQuery;
    data[index].from_port = cudaGraphKernelNodePortProgrammatic;
    data[index].type = cudaGraphDependencyTypeProgrammatic;
  }
  return cudaSuccess;
}
cudaError_t cudaGraphDebugDotPrint(cudaGraph_t handle, const char* path, unsigned) {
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
  return file ? cudaSuccess : cudaErrorOperatingSystem;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) {
  return checked([&] {
    *ready = reinterpret_cast<cudaGraphExec_t>(new Graph(*reinterpret_cast<Graph*>(graph)));
  });
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
  return checked([&] {
    ++device().statistics.graph_launches;
    device().enqueue(device().stream(stream), *reinterpret_cast<Graph*>(ready));
  });
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return releasing([&] { delete reinterpret_cast<Graph*>(graph); });
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
  return releasing([&] { delete reinterpret_cast<Graph*>(ready); });
}

}  // extern "C"
