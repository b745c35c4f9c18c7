// Makes a handler from a function of one lane's values.
#pragma once

#include <utility>

#include "bits.h"
#include "syntax.h"
#include "warp.h"

namespace emulator::ptx {
namespace detail {

template <class Function, class Result, class... Arguments, size_t... Index>
Handler handler_for(Function function, Result (Function::*)(Arguments...) const,
                    std::index_sequence<Index...>) {
  static const Function stored = function;
  return [](const MicroOp& op, Warp& warp) {
    const uint64_t* const inputs[] = {warp.registers[op.inputs[Index]].values...};
    uint64_t* const output = warp.output(op.outputs[0]).values;
#pragma GCC ivdep
    for (int lane = 0; lane < kWarpSize; ++lane) {
      output[lane] = to_bits(stored(from_bits<Arguments>(inputs[Index][lane])...));
    }
    warp.commit(op.outputs[0]);
  };
}

template <class Function, class Result, class... Arguments>
auto indices_of(Result (Function::*)(Arguments...) const) -> std::index_sequence_for<Arguments...>;

}  // namespace detail

// The lambda captures nothing. It also runs on inactive lanes, so no value may make it trap.
template <class Function>
Handler lanewise(Function function) {
  constexpr auto call = &Function::operator();
  return detail::handler_for(function, call, decltype(detail::indices_of(call)){});
}

// Calls `make` with a zero of the C++ type that matches. Null means that there is none.
template <class Make>
Handler for_integer(Type type, Make make) {
  if (type.is_float()) return nullptr;
  if (type.bits == 16) return type.is_signed() ? make(int16_t{}) : make(uint16_t{});
  if (type.bits == 32) return type.is_signed() ? make(int32_t{}) : make(uint32_t{});
  if (type.bits == 64) return type.is_signed() ? make(int64_t{}) : make(uint64_t{});
  return nullptr;
}

template <class Make>
Handler for_float(Type type, Make make) {
  return type.bits == 64 ? make(double{}) : make(float{});
}

// Handlers that several kinds of instruction are built from.
Handler add();
Handler bitwise_and();
Handler bitwise_or();
Handler bitwise_xor();
Handler select();           // (a, b, predicate)
Handler extend(Type from);  // To 64 bits.
Handler extract_bits();     // (value, shift)
Handler insert_bits();      // (low, high, shift)
Handler minimum(Type type);
Handler maximum(Type type);

}  // namespace emulator::ptx
