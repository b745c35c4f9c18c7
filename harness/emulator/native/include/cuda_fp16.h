// CUDA's half type. Every operation rounds its result, which the host's own _Float16 need not.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __F16C__
#include <immintrin.h>
#endif

struct __half {
  uint16_t bits;

  __half() = default;
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  __half(Number value) {
#ifdef __F16C__
    bits = _cvtss_sh(static_cast<float>(value), _MM_FROUND_TO_NEAREST_INT);
#else
    const _Float16 rounded = static_cast<float>(value);
    std::memcpy(&bits, &rounded, sizeof bits);
#endif
  }
  operator float() const {
#ifdef __F16C__
    return _cvtsh_ss(bits);
#else
    _Float16 value;
    std::memcpy(&value, &bits, sizeof bits);
    return value;
#endif
  }
};
using half = __half;

struct alignas(4) __half2 {
  half x, y;
};
using half2 = __half2;

inline half operator+(half a, half b) { return float(a) + float(b); }
inline half operator-(half a, half b) { return float(a) - float(b); }
inline half operator*(half a, half b) { return float(a) * float(b); }
inline half operator/(half a, half b) { return float(a) / float(b); }
inline half operator-(half a) { return -float(a); }
inline bool __hgt(half a, half b) { return float(a) > float(b); }
inline bool __hlt(half a, half b) { return float(a) < float(b); }
inline float __half2float(half value) { return value; }
inline half __float2half(float value) { return value; }
inline half __float2half_rn(float value) { return value; }
