// Stands in for libcuda. A module's image is the path of its kernels, compiled for the host.
#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "device.h"
#include "kernel_abi.h"

using emulator::device;

namespace {

constexpr size_t kMostThreads = 1024, kMostBlocksInYZ = 65535, kDefaultSharedBytes = 48 << 10;
int capability = 80;

struct Function {
  std::string name;
  const emulator::KernelEntry* entry;
  size_t most_shared_bytes = kDefaultSharedBytes;
};

template <class Action>
CUresult checked(Action action) {
  const std::lock_guard<std::recursive_mutex> lock(device().mutex);
  action();
  return device().fault.empty() ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

bool fits(const emulator::LaunchShape& shape, const Function& function) {
  const size_t threads = size_t{shape.block.x} * shape.block.y * shape.block.z;
  return threads && threads <= kMostThreads && shape.grid.x && shape.grid.y && shape.grid.z &&
         shape.grid.y <= kMostBlocksInYZ && shape.grid.z <= kMostBlocksInYZ &&
         shape.shared_bytes <= function.most_shared_bytes;
}

bool starts_early(const CUlaunchConfig& config) {
  return std::any_of(config.attrs, config.attrs + config.numAttrs, [](const auto& attribute) {
    return attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  });
}

void launch(const CUlaunchConfig& config, const Function& function, void** arguments) {
  const emulator::LaunchShape shape{{config.gridDimX, config.gridDimY, config.gridDimZ},
                                    {config.blockDimX, config.blockDimY, config.blockDimZ},
                                    config.sharedMemBytes,
                                    starts_early(config)};
  if (!fits(shape, function)) return device().fail(function.name + " has an invalid launch shape");
  std::vector<uint64_t> values(function.entry->parameter_count);
  for (size_t index = 0; index < values.size(); ++index) {
    const auto& parameter = function.entry->parameters[index];
    std::memcpy(&values[index], arguments[index], parameter.size);
    const auto* address = reinterpret_cast<const void*>(values[index]);
    if (parameter.is_pointer && address && !device().holds(address, 0, true)) {
      return device().fail(function.name + " is given memory that is not the device's");
    }
  }
  ++device().statistics.kernel_launches;
  device().enqueue(
      device().stream(config.hStream),
      [&function, shape, values]() mutable {
        std::vector<void*> pointers;
        for (auto& value : values) pointers.push_back(&value);
        if (const char* fault = function.entry->run(shape, pointers.data())) {
          device().fail(function.name + ": " + fault);
        }
      },
      function.name, shape.starts_early);
}

}  // namespace

extern "C" {

void emulator_set_capability(int value) { capability = value; }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* handle, int index) {
  *handle = index;
  return index >= 0 && index < device().count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  std::snprintf(name, size, "emulator");
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  const bool is_major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
  *value = is_major ? capability / 10 : capability % 10;
  const bool is_known = is_major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR;
  return is_known ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}
CUresult cuGetErrorName(CUresult, const char** text) {
  return *text = device().fault.c_str(), CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult result, const char** text) {
  return cuGetErrorName(result, text);
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return checked([&] {
    device().forbid_in_capture("loading kernels");
    *module = static_cast<CUmodule>(dlopen(static_cast<const char*>(image), RTLD_NOW));
    if (!*module) device().fail(dlerror());
  });
}
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* handle, CUmodule module, const char* name) {
  return checked([&] {
    const void* entry = dlsym(module, (std::string("emulated_") + name).c_str());
    if (!entry) return device().fail(std::string("there is no kernel named ") + name);
    *handle = reinterpret_cast<CUfunction>(
        new Function{name, static_cast<const emulator::KernelEntry*>(entry)});
  });
}
CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_NOT_SUPPORTED;
  reinterpret_cast<Function*>(handle)->most_shared_bytes = value;
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** arguments,
                          void**) {
  return checked([&] { launch(*config, *reinterpret_cast<Function*>(handle), arguments); });
}
CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*,
                                const cuuint64_t*, const cuuint64_t*, const cuuint32_t*,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

}  // extern "C"
