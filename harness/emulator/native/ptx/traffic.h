// What a warp's access costs a GPU's memory system.
#pragma once

#include "warp.h"

namespace emulator::ptx {

// Summed over a launch.
struct Traffic {
  uint64_t load_sectors = 0, store_sectors = 0;  // Of 32 bytes, in global memory.
  uint64_t shared_wavefronts = 0;
  uint64_t bank_conflicts = 0;  // The wavefronts beyond the fewest possible.

  void count_global(const Lanes& addresses, LaneMask lanes, bool is_store);
  void count_shared(const Lanes& addresses, LaneMask lanes, int size);
};

}  // namespace emulator::ptx
