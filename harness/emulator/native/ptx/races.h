// Finds races between the threads of one launch, whatever order they happened to run in.
#pragma once

#include <cstdint>

#include "warp.h"

namespace emulator::ptx {

// When an access happened and which thread made it, with flags. Zero means that there was none.
using Stamp = uint64_t;
enum : Stamp {
  kThreadBits = 0x3ff,
  kSeveralLanes = 1 << 10,  // It also stands for accesses by other lanes of that thread's warp.
  kSeveralWarps = 1 << 11,
  kAtomicStamp = 1 << 12,
  kInFlight = 1 << 13,  // A cp.async that its thread has not waited for.
  kTick = 1 << 14,      // The time is counted from this bit up.
};

// The last accesses to a few bytes.
struct Cell {
  Stamp write, read;
};

// The happens-before relation. Blocks run one after another, and the clock ticks at each block's
// start and at each barrier, so a stamp's time tells which barriers have been passed since.
class Order {
 public:
  void start_block() { block_start_ = last_barrier_ = now_ += kTick; }
  void sync_block() { last_barrier_ = now_ += kTick; }
  void sync_warp(int first_thread, LaneMask lanes) {
    now_ += kTick;
    for (int lane : LanesOf{lanes}) last_warp_sync_[first_thread + lane] = now_;
  }

  Stamp stamp(int thread) const { return now_ | thread; }
  bool is_from_earlier_block(Stamp stamp) const { return stamp < block_start_; }

  // Each block has shared memory of its own, so there an earlier block's stamp means nothing.
  bool precedes(Stamp earlier, int thread, bool is_shared) const {
    if (earlier < last_barrier_) return is_shared || !earlier || earlier >= block_start_;
    const int other = earlier & kThreadBits;
    if (earlier & kSeveralWarps || other / kWarpSize != thread / kWarpSize) return false;
    if (other == thread && !(earlier & kSeveralLanes)) return true;
    return earlier < last_warp_sync_[thread] && earlier < last_warp_sync_[other];
  }

  // One stamp for an earlier access and this thread's, such that what follows it follows both.
  Stamp joined(Stamp earlier, int thread, bool is_shared) const {
    if (precedes(earlier, thread, is_shared)) return stamp(thread);
    if (is_from_earlier_block(earlier)) return earlier;
    const bool is_same_warp = (earlier & kThreadBits) / kWarpSize == thread / kWarpSize;
    return stamp(thread) | (earlier & kSeveralWarps) |
           (is_same_warp ? kSeveralLanes : kSeveralWarps);
  }

 private:
  Stamp now_ = 0, block_start_ = 0, last_barrier_ = 0;
  Stamp last_warp_sync_[kThreadBits + 1] = {};
};

}  // namespace emulator::ptx
