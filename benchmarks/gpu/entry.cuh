#include "harness.cuh"

// One kernel template as a kernel of its own, as TVM's code generator would declare it.
#define KERNEL_CASE(name, threads, parameters, arguments, ...)            \
  extern "C" __global__ __launch_bounds__(threads) void name parameters { \
    harness::launch<__VA_ARGS__> arguments;                               \
  }
