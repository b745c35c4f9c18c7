// Runs a kernel's grid.
#pragma once

#include <array>
#include <vector>

#include "../footprint.h"
#include "program.h"
#include "traffic.h"

namespace emulator::ptx {

using Dimensions = std::array<unsigned, 3>;

struct Launch {
  const Kernel* kernel;
  Dimensions grid, block;
  size_t dynamic_shared_bytes;
  bool starts_early;             // Programmatic dependent launch.
  std::vector<char> parameters;  // As `kernel->parameters` lays them out.

  size_t thread_count() const { return size_t{block[0]} * block[1] * block[2]; }
};

struct Counters {
  std::vector<uint64_t> executions;  // By warps, for each of the kernel's instructions.
  Traffic traffic;
};

// The kernel may touch only `allocations` and its module's variables. `counters` may be null.
// Throws a Fault that names the kernel.
void run(const Launch& launch, std::vector<Range> allocations, Footprint& footprint,
         Counters* counters);

}  // namespace emulator::ptx
