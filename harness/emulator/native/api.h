// What the files that stand in for libcuda share.
#pragma once

#include <cuda.h>

#include <vector>

#include "device.h"
#include "fault.h"

namespace emulator {

// A context is its device's index, plus one.
inline thread_local std::vector<CUcontext> context_stack;

template <class Action>
CUresult driver_call(Action action) {
  const std::lock_guard<std::recursive_mutex> lock(device().mutex);
  try {
    if (context_stack.empty()) fail({"a call of CUDA with no current context"});
    action();
  } catch (const Fault& fault) {
    device().fail(fault.message);
  }
  return device().fault.empty() ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

}  // namespace emulator
