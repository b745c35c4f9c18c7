// The state of the stand-in GPU. Work is deferred until something waits for it, so that a missing
// wait gives a wrong answer here too.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace emulator {

struct Task {
  std::function<void()> action;
  std::vector<std::shared_ptr<Task>> prerequisites;
  size_t captured_as = 0;
  bool is_done = false;
};

struct GraphNode {
  std::function<void()> action;
  std::vector<size_t> prerequisites;
  std::string kernel;  // Its name, if the node is a launch.
  bool starts_early;
};
using Graph = std::vector<GraphNode>;

struct Stream;
struct Capture {
  Stream* origin;
  Graph graph;
};

struct Stream {
  std::vector<std::shared_ptr<Task>> tail;  // What its next task waits for.
  std::shared_ptr<Capture> capture;
};

struct Event {
  std::vector<std::shared_ptr<Task>> tail;
  std::shared_ptr<Capture> capture;
};

struct Allocation {
  size_t size;
  bool is_on_device;
};

struct Statistics {
  long kernel_launches, graph_launches, captures, allocations, synchronisations, longest_path;
};

class Device {
 public:
  std::recursive_mutex mutex;
  Statistics statistics{};
  int count = 1;      // How many devices a program sees. They all share this state.
  std::string fault;  // The first rule that was broken. Every later call fails too.

  void fail(const std::string& message);
  bool forbid_in_capture(const char* what);

  void* allocate(size_t size, bool is_on_device);
  void release(void* address);
  bool holds(const void* address, size_t size, bool is_on_device) const;

  Stream* create_stream();
  void destroy_stream(Stream* stream);
  Stream& stream(void* handle) { return handle ? *static_cast<Stream*>(handle) : default_stream_; }
  void enqueue(Stream& stream, std::function<void()> action, const std::string& kernel = "",
               bool starts_early = false);
  void finish(const std::vector<std::shared_ptr<Task>>& tasks);
  void finish_everything();

  void begin_capture(Stream& stream);
  void wait_for(Stream& stream, const Event& event);
  Graph* end_capture(Stream& stream);
  void run(const Graph& graph);

 private:
  std::map<const char*, Allocation> allocations_;
  std::vector<Stream*> streams_;
  Stream default_stream_;
};

Device& device();

}  // namespace emulator
