// The arithmetic on one block's tile of a matmul: tensor cores for half, FMAs for float.
#pragma once

#include "ptx.cuh"
#include "tensor.cuh"

namespace harness {

// `WarpsK` warps split each stage's K, which keeps a GPU busy on a few long sums.
// In direct.cuh, the rows are a patch `Across` pixels wide, and a block does `Repeats` patches.
template <int Rows, int Columns, int K, int WarpsM, int WarpsN, int WarpsK, int Stages, int Across,
          int Repeats>
struct Tile {
  static constexpr int kAcross = Across, kRepeats = Repeats;
  static constexpr int kRows = Rows, kColumns = Columns, kK = K, kStages = Stages;
  static constexpr int kWarpsM = WarpsM, kWarpsN = WarpsN, kWarpsK = WarpsK;
  static constexpr int kThreads = 32 * WarpsM * WarpsN * WarpsK;
};

// Rows are 16 bytes longer than their data, so that eight of them fall in different banks.
template <class T, class Shape>
struct __align__(16) Stage {
  T a[Shape::kRows][Shape::kK + 16 / sizeof(T)];
  T b[Shape::kK][Shape::kColumns + 16 / sizeof(T)];
};

template <class Shape>
struct __align__(16) Sums {
  float part[Shape::kWarpsK][Shape::kRows][Shape::kColumns + 8];
};

template <class T, class Shape>
struct Accumulator;

template <class Shape>
struct Accumulator<half, Shape> {
  static constexpr int kM = Shape::kRows / Shape::kWarpsM / 16;
  static constexpr int kN = Shape::kColumns / Shape::kWarpsN / 8;
  static_assert(kM > 0 && kN % 2 == 0 && Shape::kK % (16 * Shape::kWarpsK) == 0);

  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int first_row = warp % Shape::kWarpsM * kM * 16;
  const int first_column = warp / Shape::kWarpsM % Shape::kWarpsN * kN * 8;
  const int part = warp / (Shape::kWarpsM * Shape::kWarpsN);
  float sums[kM][kN][4] = {};

  HARNESS_INLINE void add(const Stage<half, Shape>& stage) {
    const int line = lane % 16, side = lane / 16 * 8;
#pragma unroll
    for (int step = 0; step < Shape::kK / 16; step += Shape::kWarpsK) {
      const int k = (step + part) * 16;
      unsigned a[kM][4], b[kN / 2][4];
#pragma unroll
      for (int m = 0; m < kM; ++m)
        load_matrices(a[m], &stage.a[first_row + m * 16 + line][k + side]);
#pragma unroll
      for (int n = 0; n < kN / 2; ++n) {
        load_transposed_matrices(b[n], &stage.b[k + line][first_column + n * 16 + side]);
      }
#pragma unroll
      for (int m = 0; m < kM; ++m) {
#pragma unroll
        for (int n = 0; n < kN; ++n) multiply_matrices(sums[m][n], a[m], &b[n / 2][n % 2 * 2]);
      }
    }
  }

  HARNESS_INLINE void write(Sums<Shape>& to) const {
#pragma unroll
    for (int m = 0; m < 2 * kM; ++m) {
      float* line = &to.part[part][first_row + m * 8 + lane / 4][first_column + lane % 4 * 2];
#pragma unroll
      for (int n = 0; n < kN; ++n) {
        const float* pair = &sums[m / 2][n][m % 2 * 2];
        *reinterpret_cast<Floats<2>*>(line + n * 8) = {pair[0], pair[1]};
      }
    }
  }
};

template <class Shape>
struct Accumulator<float, Shape> {
  static constexpr int kAcross = Shape::kColumns / 4, kDown = Shape::kThreads / kAcross;
  static constexpr int kM = Shape::kRows / kDown;
  static_assert(Shape::kWarpsK == 1 && kM * kDown == Shape::kRows);

  const int first_row = threadIdx.x / kAcross, column = threadIdx.x % kAcross * 4;
  Floats<4> sums[kM] = {};

  HARNESS_INLINE void add(const Stage<float, Shape>& stage) {
#pragma unroll 2
    for (int k = 0; k < Shape::kK; k += 4) {
      Floats<4> b[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        b[i] = *reinterpret_cast<const Floats<4>*>(&stage.b[k + i][column]);
#pragma unroll
      for (int m = 0; m < kM; ++m) {
        const auto a = *reinterpret_cast<const Floats<4>*>(&stage.a[first_row + m * kDown][k]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
#pragma unroll
          for (int n = 0; n < 4; ++n) sums[m][n] += a[i] * b[i][n];
        }
      }
    }
  }

  HARNESS_INLINE void write(Sums<Shape>& to) const {
#pragma unroll
    for (int m = 0; m < kM; ++m) {
      *reinterpret_cast<Floats<4>*>(&to.part[0][first_row + m * kDown][column]) = sums[m];
    }
  }
};

}  // namespace harness
