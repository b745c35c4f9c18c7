// CUDA's threads as fibers. Each warp runs as far ahead of the others as its barriers allow, so a
// missing barrier gives a wrong answer.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>

#include "kernel_abi.h"

static emulator::Dimensions threadIdx, blockIdx, blockDim, gridDim;

// Saves the registers that a callee must keep, leaves the stack pointer in `from`, and resumes
// `to`.
extern "C" __attribute__((visibility("hidden"))) void emulator_switch(void** from, void* to);

namespace emulator {

constexpr int kWarp = 32, kMostThreads = 1024;
constexpr size_t kStackBytes = (128 << 10) + 320;  // Not a power of two, to spread over the cache.

enum class State { kNew, kAtWarpBarrier, kAtBlockBarrier, kReleased, kDone };

struct Thread {
  void* stack_pointer;
  char* stack;
  State state;
  int rank;
  Dimensions index;
};

struct Block {
  Thread threads[kMostThreads];
  Thread* current;
  void* scheduler;
  void (*kernel)(void**);
  void** arguments;
  const char* fault;
  std::vector<char*> spare_stacks;
  uint64_t exchange[kWarp];
  std::vector<uint8_t> shared;
  bool has_followed;
};
static Block block;

inline int lane() { return block.current->rank % kWarp; }

inline void suspend(State state) {
  block.current->state = state;
  emulator_switch(&block.current->stack_pointer, block.scheduler);
}

inline void fail(const char* fault) {
  block.fault = fault;
  suspend(State::kDone);
}

inline void start_thread() {
  block.kernel(block.arguments);
  suspend(State::kDone);
}

inline void give_stack(Thread& thread) {
  if (block.spare_stacks.empty()) block.spare_stacks.push_back(new char[kStackBytes]);
  thread.stack = block.spare_stacks.back();
  block.spare_stacks.pop_back();
  void** top = reinterpret_cast<void**>(thread.stack + kStackBytes);
#if defined(__x86_64__)
  void** frame = top - 8;  // Six registers, the address to resume at, and a return address.
  frame[6] = reinterpret_cast<void*>(start_thread);
#else
  void** frame = top - 20;  // x19 to x30, and d8 to d15.
  frame[11] = reinterpret_cast<void*>(start_thread);
#endif
  thread.stack_pointer = frame;
}

// Returns whether the thread now waits for the rest of its warp.
inline bool resume(Thread& thread) {
  if (thread.state == State::kDone || thread.state == State::kAtBlockBarrier) return false;
  if (thread.state == State::kNew) give_stack(thread);
  block.current = &thread;
  threadIdx = thread.index;
  emulator_switch(&block.scheduler, thread.stack_pointer);
  if (thread.state == State::kDone) block.spare_stacks.push_back(thread.stack);
  return thread.state == State::kAtWarpBarrier;
}

inline void run_block(int count) {
  for (int rank = 0; rank < count; ++rank) block.threads[rank].state = State::kNew;
  for (bool is_live = true; is_live && !block.fault;) {
    for (int first = 0; first < count; first += kWarp) {
      for (bool is_waiting = true; is_waiting && !block.fault;) {
        is_waiting = false;
        for (int rank = first; rank < std::min(count, first + kWarp); ++rank) {
          is_waiting |= resume(block.threads[rank]);
        }
      }
    }
    is_live = false;
    for (int rank = 0; rank < count; ++rank) {
      if (block.threads[rank].state != State::kAtBlockBarrier) continue;
      block.threads[rank].state = State::kReleased;
      is_live = true;
    }
  }
}

inline const char* run_grid(void (*kernel)(void**), const LaunchShape& shape, void** arguments) {
  gridDim = shape.grid;
  blockDim = shape.block;
  block.kernel = kernel;
  block.arguments = arguments;
  const unsigned count = blockDim.x * blockDim.y * blockDim.z;
  for (unsigned rank = 0; rank < count; ++rank) {
    block.threads[rank].rank = rank;
    block.threads[rank].index = {rank % blockDim.x, rank / blockDim.x % blockDim.y,
                                 rank / (blockDim.x * blockDim.y)};
  }
  // Backwards, since a GPU promises no order.
  for (unsigned z = gridDim.z; z--;) {
    for (unsigned y = gridDim.y; y--;) {
      for (unsigned x = gridDim.x; x-- && !block.fault;) {
        blockIdx = {x, y, z};
        block.shared = std::vector<uint8_t>(shape.shared_bytes, 0xff);  // NaN, as floats.
        block.has_followed = false;
        run_block(count);
        if (shape.starts_early && !block.has_followed && !block.fault) {
          block.fault = "it starts early, and never waits for the kernels before it";
        }
      }
    }
  }
  return block.fault;
}

template <class Value>
Value shuffle(Value value, int source_lane) {
  std::memcpy(&block.exchange[lane()], &value, sizeof value);
  suspend(State::kAtWarpBarrier);
  std::memcpy(&value, &block.exchange[source_lane], sizeof value);
  suspend(State::kAtWarpBarrier);
  return value;
}

template <auto Kernel>
struct Entry;

template <class... Arguments, void (*Kernel)(Arguments...)>
struct Entry<Kernel> {
  template <size_t... Index>
  static void unpack(void** arguments, std::index_sequence<Index...>) {
    Kernel(*static_cast<Arguments*>(arguments[Index])...);
  }
  static void call(void** arguments) { unpack(arguments, std::index_sequence_for<Arguments...>{}); }
  static const char* run(const LaunchShape& shape, void** arguments) {
    return run_grid(call, shape, arguments);
  }
  static constexpr Parameter parameters[] = {{sizeof(Arguments), std::is_pointer_v<Arguments>}...};
  static constexpr KernelEntry entry{run, parameters, sizeof...(Arguments)};
};

}  // namespace emulator

#define EMULATE_KERNEL(name) \
  extern "C" const emulator::KernelEntry emulated_##name = emulator::Entry<name>::entry;
