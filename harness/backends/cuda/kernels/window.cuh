// Kernels that keep channels apart: depthwise convolution, pooling and copies.
#pragma once

#include "ptx.cuh"
#include "tensor.cuh"

namespace harness {

// A thread for each `Width` channels of each row.
template <class Core, class Result, int Rows, int Width>
struct PerElement {
  static HARNESS_INLINE void run(Tensors tensors) {
    constexpr unsigned kVectors = Result::kChannels / Width;
    const unsigned item = blockIdx.x * blockDim.x + threadIdx.x;
    wait_for_earlier_kernels();
    if (item >= Rows * kVectors) return;
    const int row = item / kVectors, channel = item % kVectors * Width;
    Result::finish(tensors, Core::template compute<Width>(tensors, row, channel), row, channel);
  }
};

template <class Source>
struct Copy {
  template <int N>
  static HARNESS_INLINE Floats<N> compute(Tensors tensors, int row, int channel) {
    return Source::template load<N>(tensors, channel, row);
  }
};

// Calls visit(y, x, tap) for each tap of a window that is not padding.
template <class Y, class X, class Visit>
HARNESS_INLINE void each_tap(const Pixel<Y, X>& at, Visit visit) {
  constexpr int kRowsUnrolled = Y::kTaps * X::kTaps <= 9 ? Y::kTaps : 1;
  constexpr int kColumnsUnrolled = X::kTaps <= 7 ? X::kTaps : 4;
#pragma unroll kRowsUnrolled
  for (int i = 0; i < Y::kTaps; ++i) {
#pragma unroll kColumnsUnrolled
    for (int j = 0; j < X::kTaps; ++j) {
      const int y = at.y + i * Y::kDilation, x = at.x + j * X::kDilation;
      if (Y::holds(y) && X::holds(x)) visit(y, x, i * X::kTaps + j);
    }
  }
}

template <class Source, class Y, class X, class Weights>
struct Depthwise {
  template <int N>
  static HARNESS_INLINE Floats<N> compute(Tensors tensors, int row, int channel) {
    const auto at = Pixel<Y, X>::of(row);
    Floats<N> sum = splat<N>(0);
    each_tap(at, [&](int y, int x, int tap) {
      const auto values = Source::template load<N>(tensors, channel, at.image, y, x);
      const auto weights = Weights::template load<N>(tensors, channel, tap);
#pragma unroll
      for (int i = 0; i < N; ++i) sum[i] += values[i] * weights[i];
    });
    return sum;
  }
};

HARNESS_INLINE float lowest() { return __uint_as_float(0xff800000u); }

template <class Source, class Y, class X, bool IsMax, bool CountsPadding>
struct Pool {
  template <int N>
  static HARNESS_INLINE Floats<N> compute(Tensors tensors, int row, int channel) {
    const auto at = Pixel<Y, X>::of(row);
    Floats<N> result = splat<N>(IsMax ? lowest() : 0);
    int inside = 0;
    each_tap(at, [&](int y, int x, int) {
      const auto values = Source::template load<N>(tensors, channel, at.image, y, x);
      ++inside;
#pragma unroll
      for (int i = 0; i < N; ++i)
        result[i] = IsMax ? maximum(result[i], values[i]) : result[i] + values[i];
    });
    if constexpr (!IsMax) {
      const float share = 1.f / (CountsPadding ? Y::kTaps * X::kTaps : inside ? inside : 1);
#pragma unroll
      for (int i = 0; i < N; ++i) result[i] *= share;
    }
    return result;
  }
};

// The same max pool applied again and again, each time with a result of its own. A block holds
// `Width` channels of one whole image in shared memory, and pools rows and columns in turn.
template <class Source, class Y, class X, int Width, class... Results>
struct PoolChain {
  static constexpr int kPixels = Y::kSize * X::kSize;
  using Values = Pack<typename Source::Element, Width>;

  template <class Along, int Pitch>
  static HARNESS_INLINE Floats<Width> largest(const Values* plane, int pixel, int position) {
    Floats<Width> result = splat<Width>(lowest());
#pragma unroll
    for (int tap = 0; tap < Along::kTaps; ++tap) {
      const int at = Along::origin(position) + tap * Along::kDilation;
      if (!Along::holds(at)) continue;
      const Values values = plane[pixel + (at - position) * Pitch];
#pragma unroll
      for (int i = 0; i < Width; ++i) result[i] = maximum(result[i], float(values[i]));
    }
    return result;
  }

  template <class Result>
  static HARNESS_INLINE void pool(Tensors tensors, Values (&planes)[2][kPixels], int image,
                                  int channel) {
    using T = typename Source::Element;
    __syncthreads();
    for (int pixel = threadIdx.x; pixel < kPixels; pixel += blockDim.x) {
      planes[1][pixel] = convert<T>(largest<X, 1>(planes[0], pixel, pixel % X::kSize));
    }
    __syncthreads();
    for (int pixel = threadIdx.x; pixel < kPixels; pixel += blockDim.x) {
      const auto result = largest<Y, X::kSize>(planes[1], pixel, pixel / X::kSize);
      planes[0][pixel] = convert<T>(result);
      Result::finish(tensors, result, image * kPixels + pixel, channel);
    }
  }

  static HARNESS_INLINE void run(Tensors tensors) {
    __shared__ Values planes[2][kPixels];
    constexpr int kVectors = Source::kChannels / Width;
    const int image = blockIdx.x / kVectors, channel = blockIdx.x % kVectors * Width;
    wait_for_earlier_kernels();
    for (int pixel = threadIdx.x; pixel < kPixels; pixel += blockDim.x) {
      const int y = pixel / X::kSize, x = pixel % X::kSize;
      const auto values = Source::template load<Width>(tensors, channel, image, y, x);
      planes[0][pixel] = convert<typename Source::Element>(values);
    }
    (pool<Results>(tensors, planes, image, channel), ...);
  }
};

}  // namespace harness
