// Convolutions and matmuls: a pipeline of tiles through shared memory, then the epilogue.
//
// Slices are independent matmuls: a convolution's groups, or a batch of matrices.
#pragma once

#include "ptx.cuh"
#include "tensor.cuh"
#include "tile.cuh"

namespace harness {

// A convolution's left operand: each result's window, never written out.
template <class Source, class Y, class X, int Images, int Groups>
struct Patches {
  using Element = typename Source::Element;
  static constexpr int kTapK = Source::kChannels / Groups, kSlices = Groups;
  static constexpr int kRows = Images * Y::kOutputs * X::kOutputs;
  static constexpr int kK = Y::kTaps * X::kTaps * kTapK;
  static constexpr int kWidth = kTapK % Source::kWidth ? 1 : Source::kWidth;
  static constexpr bool kSlicesAreRows = false;
  using Cursor = Pixel<Y, X>;

  static HARNESS_INLINE Cursor locate(int row) { return Cursor::of(row); }
  static HARNESS_INLINE bool find(const Element*& found, Tensors tensors, int slice,
                                  const Cursor& at, unsigned k) {
    const int y = at.y + k / (kTapK * X::kTaps) * Y::kDilation;
    const int x = at.x + k / kTapK % X::kTaps * X::kDilation;
    found = Source::address(tensors, slice * kTapK + k % kTapK, at.image, y, x);
    return Y::holds(y) && X::holds(x);
  }
};

// A batch of matrices.
template <class Source, int Slices, int Rows>
struct Matrices {
  using Element = typename Source::Element;
  static constexpr int kSlices = Slices, kRows = Rows, kK = Source::kChannels;
  static constexpr int kWidth = Source::kWidth;
  static constexpr bool kSlicesAreRows = true;
  using Cursor = int;

  static HARNESS_INLINE Cursor locate(int row) { return row; }
  static HARNESS_INLINE bool find(const Element*& found, Tensors tensors, int slice, Cursor row,
                                  int column) {
    found = Source::address(tensors, column, slice, row);
    return true;
  }
};

// Copies 16 bytes of an operand's row to shared memory, as type T, with zeros beyond its edges.
template <class Operand, class T>
HARNESS_INLINE void fetch(T* to, Tensors tensors, int slice, const typename Operand::Cursor& row,
                          bool has_row, int column) {
  constexpr int kChunk = 16 / sizeof(T);
  const typename Operand::Element* from;
  if constexpr (sizeof(*from) == sizeof(T) && Operand::kWidth >= kChunk) {
    const bool is_valid =
        Operand::find(from, tensors, slice, row, column) && has_row && column < Operand::kK;
    copy_async(to, is_valid ? from : tensors[0], is_valid);
  } else {
    Pack<T, kChunk> chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const bool is_valid = Operand::find(from, tensors, slice, row, column + i) && has_row &&
                            column + i < Operand::kK;
      chunk[i] = is_valid ? T(float(*from)) : T(0.f);
    }
    *reinterpret_cast<Pack<T, kChunk>*>(to) = chunk;
  }
}

// `Width` channels are finished at a time. With `RowsAreAdjacent`, neighbouring threads take
// neighbouring rows, which suits a result whose channels are planes.
template <class T, class A, class B, class Shape, class Results, int Width, bool RowsAreAdjacent>
struct Gemm {
  static constexpr int kChunk = 16 / sizeof(T);
  static constexpr int kColumns = Results::kChannels / (A::kSlicesAreRows ? 1 : A::kSlices);
  static constexpr int kTilesDown = ceil_div(A::kRows, Shape::kRows);
  static constexpr int kTilesAcross = ceil_div(kColumns, Shape::kColumns);
  static constexpr int kSteps = ceil_div(A::kK, Shape::kK);
  static constexpr int kStages = least(kSteps, Shape::kStages);

  union Shared {
    Stage<T, Shape> stages[kStages];
    Sums<Shape> sums;
  };

  // The threads of a block, spread over the chunks of a tile.
  template <int Rows, int Columns>
  struct Spread {
    static constexpr int kAcross = Columns / kChunk, kDown = Shape::kThreads / kAcross;
    static constexpr int kPasses = (Rows + kDown - 1) / kDown;
    static_assert(kAcross * kDown == Shape::kThreads);
    static HARNESS_INLINE int row(int pass) { return threadIdx.x / kAcross + pass * kDown; }
    static HARNESS_INLINE int column() { return threadIdx.x % kAcross * kChunk; }
    static HARNESS_INLINE bool holds(int pass) { return Rows % kDown == 0 || row(pass) < Rows; }
  };
  using OverA = Spread<Shape::kRows, Shape::kK>;
  using OverB = Spread<Shape::kK, Shape::kColumns>;

  static HARNESS_INLINE void run(Tensors tensors) {
    __shared__ Shared shared;
    const int left = blockIdx.x % kTilesAcross * Shape::kColumns;
    const int top = blockIdx.x / kTilesAcross % kTilesDown * Shape::kRows;
    const int slice = blockIdx.x / (kTilesAcross * kTilesDown);

    typename A::Cursor cursors[OverA::kPasses];
#pragma unroll
    for (int pass = 0; pass < OverA::kPasses; ++pass) {
      cursors[pass] = A::locate(top + OverA::row(pass));
    }
    const auto fill = [&](int step) {
      Stage<T, Shape>& stage = shared.stages[unsigned(step) % kStages];
      const int k = step * Shape::kK;
#pragma unroll
      for (int pass = 0; pass < OverA::kPasses; ++pass) {
        const int row = OverA::row(pass), column = OverA::column();
        const bool has_row = A::kRows % Shape::kRows == 0 || top + row < A::kRows;
        if (OverA::holds(pass)) {
          fetch<A>(&stage.a[row][column], tensors, slice, cursors[pass], has_row, k + column);
        }
      }
#pragma unroll
      for (int pass = 0; pass < OverB::kPasses; ++pass) {
        const int row = OverB::row(pass), column = OverB::column();
        const bool has_row = A::kK % Shape::kK == 0 || k + row < A::kK;
        if (OverB::holds(pass)) {
          fetch<B>(&stage.b[row][column], tensors, slice, k + row, has_row, left + column);
        }
      }
    };

    // Where all K tiles fit, all are fetched at once. Otherwise one stage is kept free for the
    // next.
    constexpr int kAhead = kSteps == kStages ? kStages : kStages - 1;
    Accumulator<T, Shape> accumulator;
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) {
      fill(step);
      commit_copies();
    }
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      await_copies<kAhead - 1>();
      __syncthreads();
      if (kAhead < kSteps && step + kAhead < kSteps) fill(step + kAhead);
      commit_copies();
      accumulator.add(shared.stages[unsigned(step) % kStages]);
    }
    __syncthreads();
    accumulator.write(shared.sums);
    __syncthreads();
    finish(tensors, shared.sums, slice, top, left);
  }

  static HARNESS_INLINE void finish(Tensors tensors, const Sums<Shape>& sums, int slice, int top,
                                    int left) {
    constexpr unsigned kAcross = Shape::kColumns / Width;
#pragma unroll 2
    for (unsigned item = threadIdx.x; item < Shape::kRows * kAcross; item += Shape::kThreads) {
      const int row = RowsAreAdjacent ? item % Shape::kRows : item / kAcross;
      const int column = (RowsAreAdjacent ? item / Shape::kRows : item % kAcross) * Width;
      if (top + row >= A::kRows || left + column >= kColumns) continue;
      auto total = *reinterpret_cast<const Floats<Width>*>(&sums.part[0][row][column]);
#pragma unroll
      for (int part = 1; part < Shape::kWarpsK; ++part) {
        const auto more = *reinterpret_cast<const Floats<Width>*>(&sums.part[part][row][column]);
#pragma unroll
        for (int i = 0; i < Width; ++i) total[i] += more[i];
      }
      Results::finish(tensors, total, top + row + (A::kSlicesAreRows ? slice * A::kRows : 0),
                      left + column + (A::kSlicesAreRows ? 0 : slice * kColumns));
    }
  }
};

}  // namespace harness
