#include "driver.h"

#include <dlfcn.h>

#include "fork.h"

namespace harness::cuda {

void* Loaded::symbol(const char* name, bool is_optional) const {
  void* found = dlsym(library, name);
  if (!found && !is_optional) {
    fail(kMachineError, path, " has no ", name, ". Install a driver for CUDA 12 or later.");
  }
  return found;
}

bool Loaded::is_usable() const { return generation == fork_generation; }

void Loaded::raise(const char* name, int status) const {
  if (!is_usable()) {
    fail(kMachineError, "CUDA cannot be used in a process that was forked after it had started. ",
         "Load the model after the fork, or start the process with multiprocessing's 'spawn'.");
  }
  const char* message = nullptr;
  Function<int, const char**>(*this, "cuGetErrorString").attempt(status, &message);
  fail(status == kOutOfMemory ? kMemoryError : kMachineError, name,
       " failed: ", message ? message : text("error ", status).c_str(), ".");
}

}  // namespace harness::cuda
