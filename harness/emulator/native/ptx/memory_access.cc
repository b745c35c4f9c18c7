// Loads, stores, atomics and asynchronous copies.
#include "lanewise.h"
#include "memory.h"
#include "translator.h"

namespace emulator::ptx {
namespace {

template <class T>
void load(const MicroOp& op, Warp& warp) {
  Payload payloads[kWarpSize];
  warp.memory->load(Request(op, warp, op.inputs[0], sizeof(T) * op.element_count), payloads);
  for (int index = 0; index < op.element_count; ++index) {
    Lanes& to = warp.registers[op.outputs[index]];
    for (int lane : LanesOf{warp.active}) to[lane] = to_bits(payloads[lane].get<T>(index));
  }
}

template <class T>
void store(const MicroOp& op, Warp& warp) {
  Payload payloads[kWarpSize];
  for (int index = 0; index < op.element_count; ++index) {
    const Lanes& from = warp.registers[op.inputs[1 + index]];
    for (int lane = 0; lane < kWarpSize; ++lane) payloads[lane].set<T>(index, from[lane]);
  }
  warp.memory->store(Request(op, warp, op.inputs[0], sizeof(T) * op.element_count), payloads);
}

// `inner` is a lanewise handler of (old value, b, c). The lanes take turns, from the last.
void atomic(const MicroOp& op, Warp& warp) {
  const Request request(op, warp, op.inputs[0], op.element_size);
  char* places[kWarpSize];
  warp.memory->locate_atomics(request, places);
  Lanes registers[4] = {};
  Warp alone{};
  alone.registers = registers;
  MicroOp update{};
  update.inputs[1] = 1, update.inputs[2] = 2, update.outputs[0] = 3;
  for (int lane = kWarpSize; lane--;) {
    if (!(warp.active >> lane & 1)) continue;
    __builtin_memcpy(&registers[0][0], places[lane], op.element_size);
    registers[1][0] = warp.registers[op.inputs[1]][lane];
    registers[2][0] = warp.registers[op.inputs[2]][lane];
    op.inner(update, alone);
    __builtin_memcpy(places[lane], &registers[3][0], op.element_size);
    warp.registers[op.outputs[0]][lane] = registers[0][0];
  }
}

void copy_async(const MicroOp& op, Warp& warp) {
  Request from(op, warp, op.inputs[1], op.element_size);
  from.space = Space::kGlobal;
  from.offset = warp.registers[op.inputs[3]][0];
  warp.memory->start_copies(Request(op, warp, op.inputs[0], op.element_size), from,
                            warp.registers[op.inputs[2]]);
}

Space take_space(Translator& t) {
  constexpr Space kSpaces[] = {Space::kGeneric,   Space::kGlobal,    Space::kGlobal,
                               Space::kShared,    Space::kShared,    Space::kLocal,
                               Space::kParameter, Space::kParameter, Space::kParameter};
  return kSpaces[1 + t.take_any({"global", "const", "shared", "shared::cta", "local", "param",
                                 "param::entry", "param::func"})];
}

// These change only how fast an access is.
void take_cache_hints(Translator& t) {
  t.take_any({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  t.take_any({"L1::evict_normal", "L1::evict_first", "L1::evict_last", "L1::no_allocate"});
  t.take_any({"L2::64B", "L2::128B", "L2::256B"});
}

MicroOp access_at(Translator& t, size_t position) {
  MicroOp op{};
  op.space = take_space(t);
  op.inputs[0] = t.address(t.operand(position));
  op.immediate = t.operand(position).offset;
  return op;
}

void translate_load_or_store(Translator& t, bool is_load) {
  MicroOp op = access_at(t, is_load);
  const Type type = t.take_type();
  take_cache_hints(t);
  t.take_any({"volatile", "weak"});
  op.is_non_coherent = is_load && t.take("nc");
  op.element_count = 1 << (1 + t.take_any({"v2", "v4", "v8"}));
  if (type.bytes() == 0 || type.bytes() * op.element_count > sizeof(Payload)) t.unknown();
  const auto make = [is_load](auto zero) -> Handler {
    return is_load ? load<decltype(zero)> : store<std::make_unsigned_t<decltype(zero)>>;
  };
  const Type integer{type.is_signed() ? Type::kSigned : Type::kBits, 8 * type.bytes()};
  op.handler = type.bits > 8      ? for_integer(integer, make)
               : type.is_signed() ? make(int8_t{})
                                  : make(uint8_t{});
  const Operand* items = t.items(!is_load, op.element_count);
  for (int index = 0; index < op.element_count; ++index) {
    if (is_load) op.outputs[index] = t.destination(items[index]);
    if (!is_load) op.inputs[1 + index] = t.read(items[index], type);
  }
  t.emit(op);
}

Handler atomic_float_sum(Translator& t, Type type) {
  if (type.bits == 64) return lanewise([](double a, double b) { return a + b; });
  if (type.bits == 32) return lanewise([](float a, float b) { return a + b; });
  if (type.kind != Type::kFloat || !t.take("noftz")) return nullptr;
  return lanewise([](uint32_t a, uint32_t b) {
    const auto sum = [](uint32_t a, uint32_t b) {
      return float_to_half(half_to_float(a) + half_to_float(b));
    };
    return sum(a, b) | sum(a >> 16, b >> 16) << 16;
  });
}

Handler atomic_update(Translator& t, Type type) {
  if (t.take("add")) return type.is_float() ? atomic_float_sum(t, type) : add();
  if (t.take("min")) return minimum(type);
  if (t.take("max")) return maximum(type);
  if (t.take("and")) return bitwise_and();
  if (t.take("or")) return bitwise_or();
  if (t.take("xor")) return bitwise_xor();
  if (t.take("exch")) return lanewise([](uint64_t, uint64_t b) { return b; });
  if (t.take("inc")) return lanewise([](uint32_t a, uint32_t b) { return a >= b ? 0 : a + 1; });
  if (t.take("dec"))
    return lanewise([](uint32_t a, uint32_t b) { return a == 0 || a > b ? b : a - 1; });
  if (!t.take("cas")) return nullptr;
  return for_integer({Type::kBits, type.bits}, [](auto zero) {
    using T = std::make_unsigned_t<decltype(zero)>;
    return lanewise([](T old, T expected, T wanted) { return old == expected ? wanted : old; });
  });
}

void translate_atomic(Translator& t, bool has_result) {
  MicroOp op = access_at(t, has_result);
  const Type type = t.take_type();
  t.take("relaxed");
  t.take_any({"cta", "gpu", "sys"});
  if (t.has("cas")) op.inputs[2] = t.read(has_result + 2, type);
  op.inputs[1] = t.read(has_result + 1, type);
  op.outputs[0] = has_result ? t.destination(t.operand(0)) : kDiscard;
  op.element_size = type.bytes();
  op.handler = atomic;
  op.inner = atomic_update(t, type);
  if (!op.inner) t.unknown();
  t.emit(op);
}

void translate_copy(Translator& t) {
  const Handler commit = [](const MicroOp&, Warp& warp) { warp.memory->commit_copies(warp); };
  const Handler wait = [](const MicroOp& op, Warp& warp) {
    warp.memory->finish_copies(warp, op.immediate);
  };
  t.take_required({"async"});
  if (t.take("commit_group")) {
    t.emit({commit});
  } else if (t.take("wait_group")) {
    t.emit({wait}).immediate = t.literal(0);
  } else if (t.take("wait_all")) {
    t.emit({commit});
    t.emit({wait});
  } else {
    t.take_required({"global"});
    const bool bypasses_l1 = t.take_required({"ca", "cg"});
    t.take_any({"L2::64B", "L2::128B", "L2::256B"});
    MicroOp op = access_at(t, 0);
    const uint64_t size = t.literal(2);
    if (op.space != Space::kShared || (size != 16 && (bypasses_l1 || (size != 4 && size != 8))))
      t.unknown();
    op.handler = copy_async;
    op.element_size = size;
    op.inputs[1] = t.address(t.operand(1));
    op.inputs[2] = t.read(t.operand_count() > 3 ? 3 : 2);
    op.inputs[3] = t.constant(t.operand(1).offset);
    if (t.operand_count() > 3 && t.is_predicate(t.operand(3))) {  // It says to ignore the source.
      op.inputs[2] = t.apply(select(), {t.constant(0), t.constant(size), op.inputs[2]});
    }
    t.emit(op);
  }
}

}  // namespace

bool translate_memory_access(Translator& t) {
  if (t.name() == "ld" || t.name() == "st") {
    translate_load_or_store(t, t.name() == "ld");
  } else if (t.name() == "atom" || t.name() == "red") {
    translate_atomic(t, t.name() == "atom");
  } else if (t.name() == "cp") {
    translate_copy(t);
  } else if (t.name() == "membar") {
    t.take_required({"cta", "gl", "sys"});  // The race checks take no order from a fence.
  } else if (t.name() == "griddepcontrol") {
    // Later kernels are taken to start at once, so launch_dependents changes nothing.
    if (t.take_required({"launch_dependents", "wait"})) {
      t.emit({[](const MicroOp&, Warp& warp) { warp.early &= ~warp.active; }});
    }
  } else {
    return false;
  }
  return true;
}

}  // namespace emulator::ptx
