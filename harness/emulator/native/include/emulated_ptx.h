// The functions of kernels/ptx.cuh, with the fragment layouts of NVIDIA's PTX manual.
#pragma once

#include <cuda_fp16.h>

#include "../threads.h"

namespace harness {
namespace emulated {

struct PendingCopy {
  void* to;
  const void* from;
  long group;
};

struct CopyQueue {
  std::vector<PendingCopy> copies;
  long committed = 0;
};
static CopyQueue queues[emulator::kMostThreads];

struct Operands {
  void* result;
  const void *first, *second;
};
static Operands warp[emulator::kWarp];

inline void require_aligned(const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % 16) emulator::fail("a misaligned address");
}

// Lanes arrive in order, so the last one can do the work of all.
template <class Work>
inline void collective(Operands operands, Work work) {
  warp[emulator::lane()] = operands;
  if (emulator::lane() == emulator::kWarp - 1) work();
  emulator::suspend(emulator::State::kAtWarpBarrier);
}

template <bool IsTransposed>
__attribute__((noinline)) void load_matrices(unsigned* to, const void* row) {
  require_aligned(row);
  collective({to, row, nullptr}, [] {
    for (int matrix = 0; matrix < 4; ++matrix) {
      uint16_t items[8][8];
      for (int line = 0; line < 8; ++line)
        std::memcpy(items[line], warp[matrix * 8 + line].first, 16);
      for (int lane = 0; lane < emulator::kWarp; ++lane) {
        const int line = lane / 4, at = lane % 4 * 2;
        const unsigned low = IsTransposed ? items[at][line] : items[line][at];
        const unsigned high = IsTransposed ? items[at + 1][line] : items[line][at + 1];
        static_cast<unsigned*>(warp[lane].result)[matrix] = low | high << 16;
      }
    }
  });
}

inline void multiply_warp() {
  typedef float Line __attribute__((vector_size(32)));
  float a[16][16];
  Line b[16], product[16] = {};
  for (int lane = 0; lane < emulator::kWarp; ++lane) {
    const int line = lane / 4, at = lane % 4 * 2;
    const half *left = (const half*)warp[lane].first, *right = (const half*)warp[lane].second;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) a[line + i / 2 % 2 * 8][at + i % 2 + i / 4 * 8] = left[i];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) b[at + i % 2 + i / 2 * 8][line] = right[i];
  }
  for (int k = 0; k < 16; ++k) {
#pragma GCC unroll 16
    for (int row = 0; row < 16; ++row) product[row] += a[row][k] * b[k];
  }
  for (int lane = 0; lane < emulator::kWarp; ++lane) {
    float* sums = static_cast<float*>(warp[lane].result);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) sums[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

// A copy lands as late as the hardware may let it.
__attribute__((noinline)) inline void await_copies(int pending) {
  CopyQueue& queue = queues[emulator::block.current->rank];
  auto copy = queue.copies.begin();
  for (; copy != queue.copies.end() && copy->group < queue.committed - pending; ++copy) {
    copy->from ? std::memcpy(copy->to, copy->from, 16) : std::memset(copy->to, 0, 16);
  }
  queue.copies.erase(queue.copies.begin(), copy);
}

}  // namespace emulated

inline void follow_earlier_kernels() { emulator::block.has_followed = true; }
inline float quick_exp(float x) { return expf(x); }
inline float quick_reciprocal(float x) { return 1 / x; }
inline void* dynamic_shared_memory() { return emulator::block.shared.data(); }

__attribute__((noinline)) inline void copy_async(void* to, const void* from, bool is_valid) {
  emulated::require_aligned(to);
  emulated::require_aligned(from);
  std::memset(to, 0xff, 16);  // It may also land at once, and spoil what others still read.
  auto& queue = emulated::queues[emulator::block.current->rank];
  queue.copies.push_back({to, is_valid ? from : nullptr, queue.committed});
}

inline void commit_copies() { ++emulated::queues[emulator::block.current->rank].committed; }

template <int Pending>
void await_copies() {
  emulated::await_copies(Pending);
}

inline void load_matrices(unsigned (&to)[4], const void* row) {
  emulated::load_matrices<false>(to, row);
}

inline void load_transposed_matrices(unsigned (&to)[4], const void* row) {
  emulated::load_matrices<true>(to, row);
}

__attribute__((noinline)) inline void multiply_matrices(float (&sums)[4], const unsigned (&a)[4],
                                                        const unsigned* b) {
  emulated::collective({sums, a, b}, emulated::multiply_warp);
}

}  // namespace harness
