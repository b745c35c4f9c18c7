// Tensors as compile-time layouts over a kernel's pointer arguments.
#pragma once

#include <cuda_fp16.h>

#define HARNESS_INLINE __device__ __forceinline__

namespace harness {

constexpr HARNESS_INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr HARNESS_INLINE int least(int a, int b) { return a < b ? a : b; }

template <class T, int N>
struct __align__(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T item[N];
  HARNESS_INLINE T& operator[](int index) { return item[index]; }
  HARNESS_INLINE const T& operator[](int index) const { return item[index]; }
};

template <int N>
using Floats = Pack<float, N>;

template <class To, class From, int N>
HARNESS_INLINE Pack<To, N> convert(const Pack<From, N>& values) {
  Pack<To, N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = To(float(values[i]));
  return result;
}

template <int N>
HARNESS_INLINE Floats<N> splat(float value) {
  Floats<N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = value;
  return result;
}

// A kernel's pointer arguments, in order.
using Tensors = void* const*;

template <int Size, int Stride>
struct Run {};

// Runs from the outermost to the innermost, as in lowering/layout.py.
template <class... Runs>
struct Axis {
  static constexpr int kSize = 1;
  static HARNESS_INLINE int offset(int) { return 0; }
};

template <int Size, int Stride, class... Inner>
struct Axis<Run<Size, Stride>, Inner...> {
  using Rest = Axis<Inner...>;
  static constexpr int kSize = Size * Rest::kSize;
  static HARNESS_INLINE int offset(int index) {
    constexpr unsigned kUnit = Rest::kSize;
    return int(index / kUnit) * Stride + Rest::offset(index % kUnit);
  }
};

// `Width` is how many adjacent channels one aligned access may take. Channels are the last axis.
template <int Slot, class T, int Offset, int Width, class Channels, class... Outer>
struct View {
  using Element = T;
  static constexpr int kWidth = Width, kChannels = Channels::kSize;

  template <class... Index>
  static HARNESS_INLINE T* address(Tensors tensors, int channel, Index... outer) {
    const int offset = ((Offset + Channels::offset(channel)) + ... + Outer::offset(outer));
    return static_cast<T*>(tensors[Slot]) + offset;
  }

  template <int N, class... Index>
  static HARNESS_INLINE Floats<N> load(Tensors tensors, int channel, Index... outer) {
    constexpr int kStep = N < Width ? N : Width;
    Pack<T, N> values;
#pragma unroll
    for (int i = 0; i < N; i += kStep) {
      const auto part = *reinterpret_cast<Pack<T, kStep>*>(address(tensors, channel + i, outer...));
#pragma unroll
      for (int j = 0; j < kStep; ++j) values[i + j] = part[j];
    }
    return convert<float>(values);
  }

  template <int N, class... Index>
  static HARNESS_INLINE void store(Tensors tensors, const Floats<N>& values, int channel,
                                   Index... outer) {
    constexpr int kStep = N < Width ? N : Width;
#pragma unroll
    for (int i = 0; i < N; i += kStep) {
      Pack<T, kStep> part;
#pragma unroll
      for (int j = 0; j < kStep; ++j) part[j] = T(values[i + j]);
      *reinterpret_cast<Pack<T, kStep>*>(address(tensors, channel + i, outer...)) = part;
    }
  }
};

// One spatial axis of a sliding window: `Size` inputs give `Outputs` results.
template <int Size, int Outputs, int Taps, int Stride, int Dilation, int Before>
struct Slide {
  static constexpr int kSize = Size, kOutputs = Outputs, kTaps = Taps, kDilation = Dilation;
  static constexpr int kStride = Stride;
  static constexpr bool kIsPadded =
      Before > 0 || (Outputs - 1) * Stride + (Taps - 1) * Dilation >= Size;
  static HARNESS_INLINE int origin(int output) { return output * Stride - Before; }
  static HARNESS_INLINE bool holds(int at) { return !kIsPadded || unsigned(at) < unsigned(Size); }
};

// Where the window of a result's row starts.
template <class Y, class X>
struct Pixel {
  int image, y, x;
  static HARNESS_INLINE Pixel of(unsigned row) {
    return {int(row / (Y::kOutputs * X::kOutputs)), Y::origin(row / X::kOutputs % Y::kOutputs),
            X::origin(row % X::kOutputs)};
  }
};

template <class Kernel, class... Pointers>
HARNESS_INLINE void launch(Pointers... pointers) {
  void* const tensors[] = {(void*)pointers...};
  Kernel::run(tensors);
}

}  // namespace harness
