// CUDA C++ for the host compiler: its keywords, built-in functions and warp operations.
#pragma once

#include <math.h>

#include "../threads.h"

#define HARNESS_EMULATOR 1
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static
#define alignas(bytes) __align__(bytes)  // CUDA allows it where C++ does not.

template <class Number>
inline Number max(Number a, Number b) {
  return a > b || b != b ? a : b;  // As on a GPU, a NaN loses to a number.
}
template <class Number>
inline Number min(Number a, Number b) {
  return a < b || b != b ? a : b;
}
template <class A, class B>
inline auto max(A a, B b) {
  return max<std::common_type_t<A, B>>(a, b);
}
template <class A, class B>
inline auto min(A a, B b) {
  return min<std::common_type_t<A, B>>(a, b);
}
inline float __uint_as_float(unsigned bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

inline void __syncthreads() { emulator::suspend(emulator::State::kAtBlockBarrier); }
inline void __syncwarp() { emulator::suspend(emulator::State::kAtWarpBarrier); }
inline unsigned __activemask() { return ~0u; }

template <class Value>
Value __shfl_sync(unsigned, Value value, int source, int width = emulator::kWarp) {
  return emulator::shuffle(value, emulator::lane() / width * width + source % width);
}
template <class Value>
Value __shfl_down_sync(unsigned, Value value, int distance, int width = emulator::kWarp) {
  const int lane = emulator::lane();
  return emulator::shuffle(value, lane % width + distance < width ? lane + distance : lane);
}
template <class Value>
Value __shfl_xor_sync(unsigned, Value value, int mask, int = emulator::kWarp) {
  return emulator::shuffle(value, emulator::lane() ^ mask);
}
