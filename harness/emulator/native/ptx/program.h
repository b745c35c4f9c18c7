// A kernel as threaded code: each PTX instruction is a few calls of handlers that work on a warp.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace emulator::ptx {

constexpr int kWarpSize = 32;

// An index into a warp's register file, which also holds constants and special registers.
using Register = uint32_t;
enum : Register {
  kNoRegister,
  kDiscard,  // PTX's `_`.
  kCarry,
  kLaneIndex,
  kThreadIndex,  // This and the next three each have an x, a y and a z.
  kBlockSize = kThreadIndex + 3,
  kBlockIndex = kBlockSize + 3,
  kGridSize = kBlockIndex + 3,
  kFirstFreeRegister = kGridSize + 3,
};

enum class Space : uint8_t { kGlobal, kShared, kLocal, kParameter, kGeneric };

// A generic address is an address in a space, plus that space's window.
constexpr int kWindowShift = 60;
constexpr uint64_t window_of(Space space) { return static_cast<uint64_t>(space) << kWindowShift; }

struct Warp;
struct MicroOp;
using Handler = void (*)(const MicroOp&, Warp&);

struct MicroOp {
  Handler handler;
  Handler inner = nullptr;  // What a handler that wraps another one calls.
  int64_t immediate = 0;    // An address's offset, or a mode.
  Space space = Space::kGlobal;
  uint8_t element_size = 0, element_count = 0;
  bool is_non_coherent = false;
  Register outputs[8] = {}, inputs[10] = {};
};

// What the scheduler has to do about an instruction.
enum class Control : uint8_t {
  kNone,
  kBranch,  // `operand`, if any, chooses among the targets.
  kExit,
  kBarrier,     // `operand`, if any, is a predicate to count over the block.
  kWarpSync,    // It waits for the lanes that `operand` names.
  kWholeWarp,   // It needs all 32 lanes.
  kReconverge,  // It waits for as many lanes as will come.
};

struct Instruction {
  uint32_t first_op = 0, end_op = 0;
  Register guard = kNoRegister, operand = kNoRegister;
  Control control = Control::kNone;
  bool is_guard_negated = false;
  bool is_branch_target = false;
  int line = 0;
  std::string_view opcode;
  std::vector<uint32_t> targets;
};

struct Range {
  uint64_t start, size;
};

struct Constant {
  Register place;
  uint64_t value;
};

struct Kernel {
  std::string name;
  std::vector<Instruction> instructions;
  std::vector<MicroOp> ops;
  std::vector<Constant> constants;
  Register register_count = kFirstFreeRegister;
  size_t most_threads = 0;
  std::vector<Range> parameters, shared_variables, global_variables;
  size_t parameter_bytes = 0, local_bytes = 0;  // Both for each thread.
  size_t static_shared_bytes = 0;
};

// Shared variables lie far apart, so that an overrun of one does not land in the next.
constexpr uint64_t kSharedSpacing = 1 << 20, kDynamicSharedStart = kSharedSpacing;

struct Module {
  explicit Module(const char* ptx);

  const std::string text;
  int capability;
  std::vector<Kernel> kernels;
  std::vector<std::unique_ptr<char[]>> variables;
};

}  // namespace emulator::ptx
