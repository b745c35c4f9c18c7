// What a GPU library's host code calls: kernel launches, engines, and the edges of the graph.
#pragma once

#include <map>

#include "engine.h"
#include "library.h"

namespace harness {

// An executor's side of those calls. They reach the one that is running on the calling thread.
class Launcher {
 public:
  Launcher(const Gpu& gpu, std::vector<Enqueue> engines);

  // While this lives, this thread's libraries put their work on `stream`.
  class Pass {
   public:
    Pass(Launcher& launcher, cuda::Handle stream);
    ~Pass();
  };

  static Launcher& current();
  cuda::Handle stream() const { return stream_; }
  void enqueue_engine(size_t region, const std::vector<void*>& addresses);
  void synchronise();
  // The library calls this before each launch, and once after the last, with the launch's number
  // and its predecessors. A stream alone would give a chain. Outside a capture it does nothing.
  void depend_on(const ffi::Shape& numbers);
  // Memory for a kernel's intermediate tensors. Each pass gets the same addresses, and no two
  // kernels share any, since they may run side by side.
  void* temporary(size_t bytes);

 private:
  const Gpu& gpu_;
  std::vector<Enqueue> engines_;
  cuda::Handle stream_ = nullptr;
  std::map<int64_t, std::vector<cuda::Handle>> ends_;  // The nodes with which each launch ended.
  std::vector<Storage> temporaries_;
  size_t temporaries_used_ = 0;
};

// Loads a library whose kernels come from `module`, a CUmodule, and that calls the current
// launcher.
std::unique_ptr<Library> load_for_gpu(const Artifact& artifact, const Build& build, const Gpu& gpu,
                                      cuda::Handle module);

}  // namespace harness
