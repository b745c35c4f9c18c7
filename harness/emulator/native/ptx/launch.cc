// Blocks run one at a time, and each warp runs as far ahead of the others as its barriers allow.
#include "launch.h"

#include <fenv.h>

#include <algorithm>

#include "../fault.h"
#include "memory.h"

namespace emulator::ptx {

void Warp::merge(Register to) {
  Lanes& lanes = registers[to];
  const uint64_t mask = active;
#pragma GCC ivdep
  for (uint64_t lane = 0; lane < kWarpSize; ++lane) {
    lanes.values[lane] = mask >> lane & 1 ? scratch.values[lane] : lanes.values[lane];
  }
}

LaneMask Warp::where_true(Register predicate) const {
  uint64_t mask = 0;
  for (uint64_t lane = 0; lane < kWarpSize; ++lane)
    mask |= (registers[predicate].values[lane] & 1) << lane;
  return mask;
}

namespace {

// Lanes of a warp that are at the same instruction.
struct Path {
  uint32_t position;
  LaneMask lanes;
};

struct ScheduledWarp : Warp {
  std::vector<Path> paths;  // In the order of their positions.
  bool is_at_barrier;

  void queue(uint32_t position, LaneMask lanes) {
    if (!lanes) return;
    auto path = paths.begin();
    while (path != paths.end() && path->position < position) ++path;
    if (path == paths.end() || path->position != position) path = paths.insert(path, {position, 0});
    path->lanes |= lanes;
  }
};

// The host program may have set another rounding mode, or to flush subnormals.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() { fegetenv(&saved_), fesetenv(FE_DFL_ENV); }
  ~DefaultFloatEnvironment() { fesetenv(&saved_); }

 private:
  fenv_t saved_;
};

class Scheduler {
 public:
  Scheduler(const Launch& launch, Memory& memory, std::vector<uint64_t>& executions)
      : launch_(launch),
        kernel_(*launch.kernel),
        memory_(memory),
        executions_(executions),
        warps_((launch.thread_count() + kWarpSize - 1) / kWarpSize),
        registers_(new Lanes[warps_.size() * kernel_.register_count]) {
    for (size_t index = 0; index < warps_.size(); ++index) set_up(warps_[index], index);
  }

  void run_block(const Dimensions& index) {
    memory_.start_block();
    for (ScheduledWarp& warp : warps_) {
      for (int axis = 0; axis < 3; ++axis) fill(warp, kBlockIndex + axis, index[axis]);
      warp.live = lanes_of(warp);
      warp.early = launch_.starts_early ? warp.live : 0;
      warp.queue(0, warp.live);
    }
    do {
      for (ScheduledWarp& warp : warps_) run_warp(warp);
    } while (pass_barrier());
    current_ = nullptr;
    // Otherwise this kernel's end would not imply the end of those before it.
    const auto never_waits = [&](const Warp& warp) { return warp.early == lanes_of(warp); };
    if (std::all_of(warps_.begin(), warps_.end(), never_waits)) {
      fail({"a block that starts early and never runs griddepcontrol.wait"});
    }
  }

  const Instruction* current() const { return current_; }

 private:
  const Launch& launch_;
  const Kernel& kernel_;
  Memory& memory_;
  std::vector<uint64_t>& executions_;
  std::vector<ScheduledWarp> warps_;
  std::unique_ptr<Lanes[]> registers_;
  const Instruction* current_ = nullptr;

  static void fill(Warp& warp, Register to, uint64_t value) {
    std::fill_n(warp.registers[to].values, kWarpSize, value);
  }

  LaneMask lanes_of(const Warp& warp) const {
    return kAllLanes >>
           (kWarpSize - std::min<int>(launch_.thread_count() - warp.first_thread, kWarpSize));
  }

  void set_up(Warp& warp, size_t index) {
    warp.registers = &registers_[index * kernel_.register_count];
    warp.memory = &memory_;
    warp.first_thread = index * kWarpSize;
    __builtin_memset(warp.registers, 0xff, kernel_.register_count * sizeof(Lanes));
    fill(warp, kCarry, 0);
    for (const Constant& constant : kernel_.constants) fill(warp, constant.place, constant.value);
    for (unsigned axis = 0, stride = 1; axis < 3; stride *= launch_.block[axis++]) {
      fill(warp, kBlockSize + axis, launch_.block[axis]);
      fill(warp, kGridSize + axis, launch_.grid[axis]);
      for (int lane = 0; lane < kWarpSize; ++lane) {
        warp.registers[kLaneIndex][lane] = lane;
        warp.registers[kThreadIndex + axis][lane] =
            (warp.first_thread + lane) / stride % launch_.block[axis];
      }
    }
  }

  static LaneMask guarded(const Warp& warp, const Instruction& instruction, LaneMask lanes) {
    if (!instruction.guard) return lanes;
    return lanes &
           (warp.where_true(instruction.guard) ^ (instruction.is_guard_negated ? kAllLanes : 0));
  }

  // The lanes that these must wait for.
  LaneMask missing_lanes(const Warp& warp, const Instruction& instruction, LaneMask lanes) const {
    if (instruction.control < Control::kBarrier) return 0;
    const LaneMask active = guarded(warp, instruction, lanes);
    if (!active) return 0;
    if (instruction.control == Control::kWholeWarp) return ~active;
    if (instruction.control == Control::kReconverge) return warp.live & ~lanes;
    if (instruction.control == Control::kBarrier) return warp.live & ~active;
    LaneMask members = 0;
    for (int lane : LanesOf{active}) {
      const LaneMask named = warp.registers[instruction.operand][lane];
      if (!(named >> lane & 1)) fail({"a lane that is not in its own member mask"});
      members |= named;
    }
    return members & warp.live & ~active;
  }

  // The path that is furthest behind goes first, so that paths meet again where they join.
  Path take_path(ScheduledWarp& warp) {
    for (bool is_last_resort : {false, true}) {
      for (auto path = warp.paths.begin(); path != warp.paths.end(); ++path) {
        current_ = &kernel_.instructions[path->position];
        if (is_last_resort ? current_->control == Control::kReconverge
                           : !missing_lanes(warp, *current_, path->lanes)) {
          const Path taken = *path;
          warp.paths.erase(path);
          return taken;
        }
      }
    }
    current_ = &kernel_.instructions[warp.paths[0].position];
    fail({"a divergent ",
          current_->control == Control::kBarrier ? "barrier" : "warp-wide instruction",
          ": some threads of warp ", std::to_string(warp.first_thread / kWarpSize),
          " never reach it"});
  }

  void run_warp(ScheduledWarp& warp) {
    while (!warp.paths.empty() && !warp.is_at_barrier) run_path(warp, take_path(warp));
  }

  void execute(Warp& warp, const Instruction& instruction) {
    const MicroOp* const ops = kernel_.ops.data();
    for (uint32_t op = instruction.first_op; op < instruction.end_op; ++op)
      ops[op].handler(ops[op], warp);
  }

  // Runs until the lanes branch, exit, must wait, or may meet others.
  void run_path(ScheduledWarp& warp, const Path path) {
    const bool is_diverged = !warp.paths.empty();
    for (uint32_t position = path.position;; ++position) {
      const Instruction& instruction = *(current_ = &kernel_.instructions[position]);
      if (position != path.position && ((is_diverged && instruction.is_branch_target) ||
                                        missing_lanes(warp, instruction, path.lanes))) {
        return warp.queue(position, path.lanes);
      }
      ++executions_[position];
      warp.active = guarded(warp, instruction, path.lanes);
      if (!warp.active) continue;
      if (instruction.control == Control::kBarrier) {
        warp.is_at_barrier = true;
        return warp.queue(position, path.lanes);
      }
      if (instruction.control == Control::kBranch || instruction.control == Control::kExit) {
        if (instruction.control == Control::kBranch) branch(warp, instruction);
        if (instruction.control == Control::kExit) warp.live &= ~warp.active;
        return warp.queue(position + 1, path.lanes & ~warp.active);
      }
      execute(warp, instruction);
    }
  }

  static void branch(ScheduledWarp& warp, const Instruction& instruction) {
    if (!instruction.operand) return warp.queue(instruction.targets[0], warp.active);
    for (int lane : LanesOf{warp.active}) {
      const uint32_t index = warp.registers[instruction.operand][lane];
      if (index >= instruction.targets.size()) fail({"a branch index that is out of range"});
      warp.queue(instruction.targets[index], 1u << lane);
    }
  }

  // Returns false once every thread has exited. As on a GPU, a barrier does not wait for those.
  bool pass_barrier() {
    const Instruction* barrier = nullptr;
    int votes = 0, threads = 0;
    for (const ScheduledWarp& warp : warps_) {
      if (!warp.is_at_barrier) continue;
      current_ = &kernel_.instructions[warp.paths[0].position];
      if (barrier && barrier != current_) {
        fail({"a divergent barrier: other warps wait at line ", std::to_string(barrier->line)});
      }
      barrier = current_;
      threads += __builtin_popcount(warp.live);
      if (barrier->operand)
        votes += __builtin_popcount(warp.live & warp.where_true(barrier->operand));
    }
    memory_.order().sync_block();
    for (ScheduledWarp& warp : warps_) {
      if (!warp.is_at_barrier) continue;
      warp.is_at_barrier = false;
      warp.barrier_votes = votes;
      warp.barrier_threads = threads;
      execute(warp, *barrier);
      ++warp.paths[0].position;
    }
    return barrier;
  }
};

}  // namespace

void run(const Launch& launch, std::vector<Range> allocations, Footprint& footprint,
         Counters* counters) {
  const Kernel& kernel = *launch.kernel;
  Memory::Layout layout{std::move(allocations), kernel.shared_variables, launch.parameters,
                        kernel.local_bytes,     launch.thread_count(),   launch.starts_early};
  for (const Range& variable : kernel.global_variables) layout.global.push_back(variable);
  layout.shared.push_back({kDynamicSharedStart, launch.dynamic_shared_bytes});
  Memory memory(layout, footprint, counters ? &counters->traffic : nullptr);
  std::vector<uint64_t> executions(kernel.instructions.size());
  Scheduler scheduler(launch, memory, executions);
  const DefaultFloatEnvironment environment;

  const auto [width, height, depth] = launch.grid;
  // Backwards, since a GPU promises no order.
  for (uint64_t block = uint64_t{width} * height * depth; block--;) {
    try {
      scheduler.run_block({unsigned(block % width), unsigned(block / width % height),
                           unsigned(block / width / height)});
    } catch (Fault& fault) {
      fault.message += ", in kernel " + kernel.name + " (block " + std::to_string(block);
      if (const Instruction* instruction = scheduler.current()) {
        fail({fault.message, ", line ", std::to_string(instruction->line),
              " of the PTX: ", instruction->opcode, ")"});
      }
      fail({fault.message, ")"});
    }
  }
  if (counters) counters->executions = std::move(executions);
}

}  // namespace emulator::ptx
