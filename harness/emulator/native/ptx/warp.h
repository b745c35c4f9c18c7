// The state that handlers work on.
#pragma once

#include "program.h"

namespace emulator::ptx {

class Memory;

// A bit for each lane.
using LaneMask = uint32_t;
constexpr LaneMask kAllLanes = ~0u;

// Iterates over the lanes of a mask.
struct LanesOf {
  LaneMask mask;
  LanesOf begin() const { return *this; }
  LanesOf end() const { return {0}; }
  int operator*() const { return __builtin_ctz(mask); }
  void operator++() { mask &= mask - 1; }
  bool operator!=(LanesOf other) const { return mask != other.mask; }
};

// One register of every lane. All have 64 bits, and a reader ignores the bits above its type: for a
// predicate, all but the lowest.
struct alignas(64) Lanes {
  uint64_t values[kWarpSize];
  uint64_t& operator[](int lane) { return values[lane]; }
  uint64_t operator[](int lane) const { return values[lane]; }
};

struct Warp {
  Lanes scratch;
  Lanes* registers;
  Memory* memory;
  int first_thread;
  LaneMask live;                       // The lanes that exist and have not exited.
  LaneMask active;                     // The lanes that run the current instruction.
  LaneMask early;                      // The lanes that have yet to run griddepcontrol.wait.
  int barrier_votes, barrier_threads;  // Of the barrier that was just passed.

  // A handler fills all lanes of `output`, and then calls `commit`, which keeps the active ones.
  Lanes& output(Register to) { return active == live ? registers[to] : scratch; }
  void commit(Register to) {
    if (active != live) merge(to);
  }
  void merge(Register to);
  LaneMask where_true(Register predicate) const;
};

}  // namespace emulator::ptx
