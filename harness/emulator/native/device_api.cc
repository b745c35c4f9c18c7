// Stands in for libcuda's devices and contexts, and has the emulator's own controls.
#include <cstdio>

#include "api.h"

using emulator::context_stack;
using emulator::device;

extern "C" {

const char* emulator_fault() { return device().fault.c_str(); }
void emulator_fail(const char* message) { device().fail(message); }
void emulator_set_device_count(int count) { device().count = count; }
void emulator_set_capability(int value) { device().capability = value; }
void emulator_set_cuda_version(int value) { device().cuda_version = value; }
const emulator::Statistics* emulator_statistics() { return &device().statistics; }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = device().cuda_version, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) {
  return *text = emulator_fault(), CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* handle, int index) {
  *handle = index;
  return index >= 0 && index < device().count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  std::snprintf(name, size, "emulator");
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  const int capability = device().capability;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return *value = capability / 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return *value = capability % 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:  // The Jetsons.
      return *value = capability == 87 || capability == 110, CUDA_SUCCESS;
    default:
      return CUDA_ERROR_NOT_SUPPORTED;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice index) {
  return *context = reinterpret_cast<CUcontext>(intptr_t{index} + 1), CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context) {
  return context_stack.push_back(context), CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  return *context = context_stack.empty() ? nullptr : context_stack.back(), CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *context = context_stack.back();
  return context_stack.pop_back(), CUDA_SUCCESS;
}
CUresult cuCtxSynchronize() {
  return emulator::driver_call([&] {
    ++device().statistics.synchronisations;
    if (device().is_capturing()) emulator::fail({"a sync during the capture of a graph"});
    device().finish_everything();
  });
}

}  // extern "C"
