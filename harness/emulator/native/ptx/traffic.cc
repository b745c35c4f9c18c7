#include "traffic.h"

#include <algorithm>

namespace emulator::ptx {
namespace {

constexpr int kSectorBytes = 32, kBankBytes = 4, kBanks = 32;

// Keeps the first lane of those whose addresses lie in the same unit.
LaneMask distinct(const Lanes& addresses, LaneMask lanes, int unit) {
  LaneMask kept = 0;
  for (int lane : LanesOf{lanes}) {
    bool is_new = true;
    for (int other : LanesOf{kept}) is_new &= (addresses[lane] ^ addresses[other]) >= unit;
    kept |= LaneMask{is_new} << lane;
  }
  return kept;
}

}  // namespace

void Traffic::count_global(const Lanes& addresses, LaneMask lanes, bool is_store) {
  (is_store ? store_sectors : load_sectors) +=
      __builtin_popcount(distinct(addresses, lanes, kSectorBytes));
}

// The banks serve 128 bytes at once, so a wide access goes in phases of 16 or 8 lanes. A phase
// takes as many wavefronts as its busiest bank has distinct words.
void Traffic::count_shared(const Lanes& addresses, LaneMask lanes, int size) {
  const int unit = std::max(size, kBankBytes), phase_lanes = kBanks * kBankBytes / unit;
  for (int first = 0; first < kWarpSize; first += phase_lanes) {
    const LaneMask phase = lanes & kAllLanes >> (kWarpSize - phase_lanes) << first;
    int words[kBanks] = {}, most = 0;
    for (int lane : LanesOf{distinct(addresses, phase, unit)}) {
      most = std::max(most, ++words[addresses[lane] / unit % phase_lanes]);
    }
    shared_wavefronts += most;
    bank_conflicts += std::max(most - 1, 0);
  }
}

}  // namespace emulator::ptx
