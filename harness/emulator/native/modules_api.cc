// Stands in for libcuda's modules and launches. A module's image is PTX text.
#include <algorithm>
#include <cstring>
#include <deque>
#include <utility>

#include "api.h"
#include "ptx/launch.h"
#include "trace.h"

using emulator::device;
using emulator::driver_call;
using emulator::fail;
namespace ptx = emulator::ptx;

namespace {

constexpr size_t kMostThreads = 1024, kMostThreadsInZ = 64, kMostBlocksInX = 0x7fffffff,
                 kMostBlocksInYZ = 65535;
constexpr size_t kDefaultSharedBytes = 48 << 10;
bool is_tracing = false;
std::string trace;

struct Function {
  std::shared_ptr<const ptx::Module> code;
  const ptx::Kernel* kernel;
  size_t most_dynamic_shared_bytes;
};

// Launches share the code, since a module may be unloaded while they are still to run.
struct Module {
  std::shared_ptr<const ptx::Module> code;
  std::deque<Function> functions;
};

// What a block may opt in to.
size_t most_shared_bytes() {
  const int capability = device().capability;
  if (capability == 75) return 64 << 10;
  if (capability == 80 || capability == 87) return 163 << 10;
  return (capability >= 90 && capability < 120 ? 227 : 99) << 10;
}

bool fits(const ptx::Launch& launch, const Function& function) {
  const auto [x, y, z] = launch.grid;
  const size_t threads = launch.thread_count();
  return threads && threads <= std::min(kMostThreads, launch.kernel->most_threads) &&
         launch.block[2] <= kMostThreadsInZ && x && y && z && x <= kMostBlocksInX &&
         y <= kMostBlocksInYZ && z <= kMostBlocksInYZ &&
         launch.dynamic_shared_bytes <= function.most_dynamic_shared_bytes;
}

bool starts_early(const CUlaunchConfig& config) {
  return std::any_of(config.attrs, config.attrs + config.numAttrs, [](const auto& attribute) {
    return attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
           attribute.value.programmaticStreamSerializationAllowed;
  });
}

// Those that the kernel's parameters point into.
std::vector<ptx::Range> allocations_of(const ptx::Launch& launch) {
  std::vector<ptx::Range> ranges;
  for (size_t offset = 0; offset + sizeof(uint64_t) <= launch.parameters.size();
       offset += sizeof(uint64_t)) {
    uint64_t address;
    std::memcpy(&address, &launch.parameters[offset], sizeof address);
    if (const auto range = device().allocation_at(address)) ranges.push_back(*range);
  }
  return ranges;
}

void launch(const CUlaunchConfig& config, const Function& function, void** arguments) {
  const ptx::Kernel& kernel = *function.kernel;
  ptx::Launch launch{&kernel,
                     {config.gridDimX, config.gridDimY, config.gridDimZ},
                     {config.blockDimX, config.blockDimY, config.blockDimZ},
                     config.sharedMemBytes,
                     starts_early(config),
                     std::vector<char>((kernel.parameter_bytes + 15) / 16 * 16)};
  if (!fits(launch, function)) fail({"an invalid launch shape, in kernel ", kernel.name});
  for (const ptx::Range& parameter : kernel.parameters) {
    std::memcpy(&launch.parameters[parameter.start], *arguments++, parameter.size);
  }
  const auto action = [launch, code = function.code](emulator::Context& context) {
    ptx::Counters counters;
    ptx::run(launch, allocations_of(launch), context.footprint, is_tracing ? &counters : nullptr);
    if (is_tracing) trace += emulator::trace_line(launch, counters, context);
  };
  ++device().statistics.kernel_launches;
  device().enqueue(device().stream(config.hStream),
                   emulator::Work{"kernel " + kernel.name, action, true, launch.starts_early});
}

}  // namespace

extern "C" {

void emulator_start_trace() { trace.clear(), is_tracing = true; }
const char* emulator_stop_trace() { return std::exchange(is_tracing, false) ? trace.c_str() : ""; }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (!std::strncmp(static_cast<const char*>(image), "\177ELF", 4))
    return CUDA_ERROR_NO_BINARY_FOR_GPU;
  return driver_call([&] {
    device().forbid_in_capture("loading kernels");
    const auto code = std::make_shared<const ptx::Module>(static_cast<const char*>(image));
    if (code->capability > device().capability)
      fail({"PTX for a later GPU than sm_", std::to_string(device().capability)});
    *module = reinterpret_cast<CUmodule>(new Module{code});
  });
}
CUresult cuModuleUnload(CUmodule module) {
  delete reinterpret_cast<Module*>(module);
  return CUDA_SUCCESS;
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  return driver_call([&] {
    Module& module = *reinterpret_cast<Module*>(handle);
    for (const ptx::Kernel& kernel : module.code->kernels) {
      if (kernel.name != name) continue;
      if (kernel.static_shared_bytes > kDefaultSharedBytes)
        fail({"too much static shared memory, in kernel ", name});
      module.functions.push_back(
          {module.code, &kernel, kDefaultSharedBytes - kernel.static_shared_bytes});
      *function = reinterpret_cast<CUfunction>(&module.functions.back());
      return;
    }
    fail({"a request for the kernel ", name, ", which the PTX does not define"});
  });
}
CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_NOT_SUPPORTED;
  return driver_call([&] {
    Function& function = *reinterpret_cast<Function*>(handle);
    if (value < 0 || function.kernel->static_shared_bytes + value > most_shared_bytes()) {
      fail({"more shared memory than sm_", std::to_string(device().capability), " has, in kernel ",
            function.kernel->name});
    }
    function.most_dynamic_shared_bytes = value;
  });
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** arguments,
                          void**) {
  return driver_call([&] { launch(*config, *reinterpret_cast<Function*>(handle), arguments); });
}

}  // extern "C"
