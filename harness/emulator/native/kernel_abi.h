// What the stand-in driver knows of a kernel that was compiled for the host.
#pragma once

#include <cstddef>

namespace emulator {

struct Dimensions {
  unsigned x, y, z;
};

struct LaunchShape {
  Dimensions grid, block;
  size_t shared_bytes;
  bool starts_early;
};

struct Parameter {
  size_t size;
  bool is_pointer;
};

struct KernelEntry {
  // Returns null, or what the kernel did wrong.
  const char* (*run)(const LaunchShape& shape, void** arguments);
  const Parameter* parameters;
  size_t parameter_count;
};

}  // namespace emulator
