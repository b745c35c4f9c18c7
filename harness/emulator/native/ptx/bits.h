// Values as the bits that a register holds. The conversions have no branches, so loops vectorise.
#pragma once

#include <cstdint>
#include <type_traits>

namespace emulator::ptx {

// Takes the low bits, whatever lies above them.
template <class T>
inline T from_bits(uint64_t bits) {
  if constexpr (std::is_same_v<T, float>) {
    return __builtin_bit_cast(float, static_cast<uint32_t>(bits));
  } else if constexpr (std::is_same_v<T, double>) {
    return __builtin_bit_cast(double, bits);
  } else {
    return static_cast<T>(bits);
  }
}

// Extends an integer by its sign, as a load or a conversion into a wider register does.
template <class T>
inline uint64_t to_bits(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return __builtin_bit_cast(uint32_t, value);
  } else if constexpr (std::is_same_v<T, double>) {
    return __builtin_bit_cast(uint64_t, value);
  } else {
    return static_cast<uint64_t>(value);
  }
}

inline float half_to_float(uint32_t half) {
  const uint32_t magnitude = half & 0x7fff, rebias = (127 - 15) << 23;
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * rebias : rebias);
  const auto subnormal = __builtin_bit_cast(uint32_t, static_cast<int32_t>(magnitude) * 0x1p-24f);
  return __builtin_bit_cast(float, (magnitude < 0x400 ? subnormal : normal) | (half & 0x8000)
                                                                                  << 16);
}

// Rounds to nearest even.
inline uint32_t float_to_half(float value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, value), magnitude = bits & 0x7fffffff;
  const uint32_t normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // The last bit of a float near 0.5 is worth 2^-24, as a subnormal half's is.
  const uint32_t subnormal = __builtin_bit_cast(uint32_t, __builtin_fabsf(value) + 0.5f) & 0x7ff;
  const uint32_t finite = magnitude < 0x38800000 ? subnormal : normal;
  const uint32_t half = (magnitude >= 0x47800000 ? 0x7c00 : finite) | (bits >> 16 & 0x8000);
  return magnitude > 0x7f800000 ? 0x7fff : half;
}

inline float bfloat_to_float(uint32_t bfloat) { return __builtin_bit_cast(float, bfloat << 16); }

// Rounds to nearest even.
inline uint32_t float_to_bfloat(float value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace emulator::ptx
