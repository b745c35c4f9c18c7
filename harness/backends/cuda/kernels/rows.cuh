// Softmax and layer normalisation. `Lanes` of a warp share a row, which they read three times.
#pragma once

#include "ptx.cuh"
#include "tensor.cuh"
#include "window.cuh"

namespace harness {

template <class Source, class Result, int Rows, int Width, int Lanes, bool IsSoftmax, class Epsilon>
struct Normalise {
  template <bool IsMax, class Term>
  static HARNESS_INLINE float reduce(Tensors tensors, int row, Term term) {
    float total = IsMax ? lowest() : 0;
    for (int at = threadIdx.x % Lanes * Width; at < Source::kChannels; at += Lanes * Width) {
      const auto values = Source::template load<Width>(tensors, at, row);
#pragma unroll
      for (int i = 0; i < Width; ++i)
        total = IsMax ? fmaxf(total, values[i]) : total + term(values[i]);
    }
#pragma unroll
    for (int distance = Lanes / 2; distance; distance /= 2) {
      const float other = __shfl_xor_sync(~0u, total, distance);
      total = IsMax ? fmaxf(total, other) : total + other;
    }
    return total;
  }

  static HARNESS_INLINE void run(Tensors tensors) {
    // Lanes past the last row repeat it, since every lane must take part in a shuffle.
    const int own_row = blockIdx.x * (blockDim.x / Lanes) + threadIdx.x / Lanes;
    const int row = own_row < Rows ? own_row : Rows - 1;
    wait_for_earlier_kernels();
    float centre = reduce<IsSoftmax>(tensors, row, [](float x) { return x; });
    if (!IsSoftmax) centre /= Source::kChannels;
    const auto shifted = [=](float x) { return IsSoftmax ? quick_exp(x - centre) : x - centre; };
    const float total = reduce<false>(tensors, row, [=](float x) {
      const float term = shifted(x);
      return IsSoftmax ? term : term * term;
    });
    const float scale =
        IsSoftmax ? 1 / total : rsqrtf(total / Source::kChannels + Epsilon::value());
    if (own_row >= Rows) return;
    for (int at = threadIdx.x % Lanes * Width; at < Source::kChannels; at += Lanes * Width) {
      auto values = Source::template load<Width>(tensors, at, row);
#pragma unroll
      for (int i = 0; i < Width; ++i) values[i] = shifted(values[i]) * scale;
      Result::finish(tensors, values, row, at);
    }
  }
};

}  // namespace harness
