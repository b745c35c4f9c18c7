// A *program* is a loaded build: immutable, and shared by all calls. An *executor* holds the state
// of one call of it, and is used by one thread at a time.
#pragma once

#include <memory>
#include <vector>

#include "artifact.h"
#include "memory.h"

namespace harness {

// Where one result goes.
struct Output {
  size_t index;
  const DLTensor* into = nullptr;  // The caller's tensor. Without one, `result` is made.
  bool is_on_device = false;       // Where it is made.
  ffi::Tensor result{nullptr};
};

struct Request {
  std::vector<const DLTensor*> inputs;
  std::vector<Output> outputs;
  void* stream = nullptr;  // The caller's.
  void* after = nullptr;   // A stream whose work must come first.
};

class Executor {
 public:
  virtual ~Executor() = default;
  // The tensors have been checked against the build.
  virtual void run(Request& request) = 0;
};

class Program {
 public:
  virtual ~Program() = default;
  virtual std::unique_ptr<Executor> create_executor(const std::vector<ffi::Tensor>& weights) = 0;
};

}  // namespace harness
