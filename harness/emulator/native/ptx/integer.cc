// Integer arithmetic, and logic on bits and predicates.
#include "lanewise.h"
#include "translator.h"

namespace emulator::ptx {

// The low bits of these results do not depend on the high bits, so one handler serves every width.
Handler add() {
  return lanewise([](uint64_t a, uint64_t b) { return a + b; });
}
Handler bitwise_and() {
  return lanewise([](uint64_t a, uint64_t b) { return a & b; });
}
Handler bitwise_or() {
  return lanewise([](uint64_t a, uint64_t b) { return a | b; });
}
Handler bitwise_xor() {
  return lanewise([](uint64_t a, uint64_t b) { return a ^ b; });
}

Handler minimum(Type type) {
  return for_integer(type, [](auto zero) {
    return lanewise([](decltype(zero) a, decltype(zero) b) { return a < b ? a : b; });
  });
}

Handler maximum(Type type) {
  return for_integer(type, [](auto zero) {
    return lanewise([](decltype(zero) a, decltype(zero) b) { return a > b ? a : b; });
  });
}

namespace {

uint64_t low_bits(uint64_t count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

Handler subtract() {
  return lanewise([](uint64_t a, uint64_t b) { return a - b; });
}
Handler multiply_add() {
  return lanewise([](uint64_t a, uint64_t b, uint64_t c) { return a * b + c; });
}

Handler shift_left() {
  return lanewise(
      [](uint64_t a, uint64_t amount) { return amount & 0xffffffc0 ? 0 : a << (amount & 63); });
}

Handler shift_right(Type type) {
  return for_integer(type, [](auto zero) {
    return lanewise([](decltype(zero) a, uint32_t amount) {
      constexpr uint32_t kLast = 8 * sizeof a - 1;
      const auto shifted = a >> (amount < kLast ? amount : kLast);
      return amount > kLast ? shifted >> 1 : shifted;
    });
  });
}

Handler multiply_wide(Type type) {
  return for_integer(type, [](auto zero) {
    return lanewise([](decltype(zero) a, decltype(zero) b) { return to_bits(a) * to_bits(b); });
  });
}

Register multiply_high(Translator& t, Type type, Register a, Register b) {
  if (type.bits < 64) {
    return t.apply(extract_bits(), {t.apply(multiply_wide(type), {a, b}), t.constant(type.bits)});
  }
  return t.apply(type.is_signed() ? lanewise([](int64_t a, int64_t b) {
                   return static_cast<__int128>(a) * b >> 64;
                 })
                                  : lanewise([](uint64_t a, uint64_t b) {
                                      return static_cast<unsigned __int128>(a) * b >> 64;
                                    }),
                 {a, b});
}

// A GPU does not trap. PTX leaves the result of a division by zero open; here it has all bits set.
template <bool IsRemainder>
Handler divide(Type type) {
  return for_integer(type, [](auto zero) {
    using T = decltype(zero);
    return lanewise([](T a, T b) -> T {
      if (b == 0) return -1;
      if (std::is_signed_v<T> && b == T(-1)) return IsRemainder ? 0 : -to_bits(a);
      return IsRemainder ? a % b : a / b;
    });
  });
}

// add.cc, addc, sub.cc, subc, and the sums of mad.cc and madc.
Register sum_with_carry(Translator& t, Type type, Register a, Register b, bool is_subtraction) {
  const Handler operation = is_subtraction ? subtract() : add();
  const Register carry = t.name().back() == 'c' ? kCarry : t.constant(0);
  const Register sum = t.apply(operation, {t.apply(operation, {a, b}), carry});
  if (t.take("cc")) {
    const Handler carry_out =
        is_subtraction ? lanewise([](uint64_t a, uint64_t b, uint64_t sum, uint64_t top) {
          return ((~a & b) | (~(a ^ b) & sum)) >> top & 1;
        })
                       : lanewise([](uint64_t a, uint64_t b, uint64_t sum, uint64_t top) {
                           return ((a & b) | ((a | b) & ~sum)) >> top & 1;
                         });
    t.write(kCarry, t.apply(carry_out, {a, b, sum, t.constant(type.bits - 1)}));
  }
  return sum;
}

Register sum(Translator& t, Type type, Register a, Register b, bool is_subtraction = false) {
  if (t.name().back() == 'c' || t.has("cc")) return sum_with_carry(t, type, a, b, is_subtraction);
  return t.apply(is_subtraction ? subtract() : add(), {a, b});
}

Register product(Translator& t, Type type) {
  enum { kLow, kHigh, kWide };
  const int part = t.take_required({"lo", "hi", "wide"});
  const Register a = t.read(1), b = t.read(2);
  if (part == kLow && t.name() == "mad" && !t.has("cc"))
    return t.apply(multiply_add(), {a, b, t.read(3)});
  if (part == kWide && type.bits == 64) t.unknown();
  const Register value =
      part == kHigh ? multiply_high(t, type, a, b) : t.apply(multiply_wide(type), {a, b});
  return t.name() == "mul" ? value : sum(t, type, value, t.read(3));
}

// add, min and max, which also take pairs.
Register add_or_extremum(Translator& t, Type type, Register a, Register b, bool is_relu) {
  if (t.name() == "add" || t.name() == "addc") return sum(t, type, a, b);
  const Register value = t.apply(t.name() == "min" ? minimum(type) : maximum(type), {a, b});
  return is_relu ? t.apply(maximum(type), {value, t.constant(0)}) : value;
}

Register single_or_pair(Translator& t, Type type) {
  const bool is_relu = t.name()[0] == 'm' && type.is_signed() && t.take("relu");
  const Register a = t.read(1), b = t.read(2), low = add_or_extremum(t, type, a, b, is_relu);
  if (!type.is_pair) return low;
  const Register shift = t.constant(16), high_a = t.apply(extract_bits(), {a, shift});
  const Register high =
      add_or_extremum(t, type, high_a, t.apply(extract_bits(), {b, shift}), is_relu);
  return t.apply(insert_bits(), {low, high, shift});
}

Register dot_product(Translator& t, Type type) {
  const Type second = t.take_type();
  const int count = t.name() == "dp4a" ? 4 : 2,
            first_byte = count == 2 ? 2 * t.take_required({"lo", "hi"}) : 0;
  const auto element = [&](size_t position, Type element_type, int index) {
    const Register shift = t.constant(index * element_type.bits);
    return t.apply(extend(element_type), {t.apply(extract_bits(), {t.read(position), shift})});
  };
  Register total = t.read(3);
  for (int index = 0; index < count; ++index) {
    const Register a = element(1, {type.kind, 32 / count}, index);
    total = t.apply(multiply_add(), {a, element(2, {second.kind, 8}, first_byte + index), total});
  }
  return total;
}

Register extract_field(Translator& t, Type type) {
  const Register shifted =
      t.apply(shift_right(type), {t.read(1), t.apply(extend({Type::kBits, 8}), {t.read(2)})});
  const Handler handler = lanewise([](uint64_t value, uint8_t length, uint8_t is_signed) {
    const uint64_t mask = low_bits(length), sign = mask ^ mask >> 1;
    return is_signed && value & sign ? value | ~mask : value & mask;
  });
  return t.apply(handler, {shifted, t.read(3), t.constant(type.is_signed())});
}

Register insert_field(Translator& t) {
  const Handler handler =
      lanewise([](uint64_t field, uint64_t into, uint64_t start, uint64_t length) {
        const uint64_t mask = start & 0xc0 ? 0 : low_bits(length & 0xff) << (start & 63);
        return (into & ~mask) | (field << (start & 63) & mask);
      });
  return t.apply(handler, {t.read(1), t.read(2), t.read(3), t.read(4)});
}

Register funnel_shift(Translator& t) {
  const bool is_right = t.take_required({"l", "r"}),
             is_clamped = t.take_required({"wrap", "clamp"});
  const Register amount = is_clamped
                              ? t.apply(minimum({Type::kUnsigned, 32}), {t.read(3), t.constant(32)})
                              : t.apply(bitwise_and(), {t.read(3), t.constant(31)});
  const Register both = t.apply(insert_bits(), {t.read(1), t.read(2), t.constant(32)});
  return t.apply(extract_bits(),
                 {both, is_right ? amount : t.apply(subtract(), {t.constant(32), amount})});
}

// How many bits the value needs, apart from its sign.
Register bit_length(Translator& t, Type type) {
  const Handler handler = lanewise([](int64_t value, uint8_t is_signed) {
    if (is_signed && value < 0) value = ~value;
    return value ? 64 - __builtin_clzll(value) : 0;
  });
  return t.apply(handler, {t.apply(extend(type), {t.read(1)}), t.constant(type.is_signed())});
}

Register find_bit(Translator& t, Type type) {
  const Handler handler = lanewise([](int32_t length, int32_t bits, int32_t as_shift) {
    return length == 0 ? -1 : as_shift ? bits - length : length - 1;
  });
  return t.apply(handler,
                 {bit_length(t, type), t.constant(type.bits), t.constant(t.take("shiftamt"))});
}

Register reverse_bits(Translator& t, Type type) {
  const Handler handler = lanewise([](uint64_t value) {
    value = (value & 0x5555555555555555) << 1 | (value >> 1 & 0x5555555555555555);
    value = (value & 0x3333333333333333) << 2 | (value >> 2 & 0x3333333333333333);
    value = (value & 0x0f0f0f0f0f0f0f0f) << 4 | (value >> 4 & 0x0f0f0f0f0f0f0f0f);
    return __builtin_bswap64(value);
  });
  return t.apply(extract_bits(), {t.apply(handler, {t.read(1)}), t.constant(64 - type.bits)});
}

Register truth_table(Translator& t) {
  const Handler handler = lanewise([](uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
    uint32_t result = 0;
    for (int row = 0; row < 8; ++row) {
      if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    }
    return result;
  });
  return t.apply(handler, {t.read(1), t.read(2), t.read(3), t.read(4)});
}

Register result_of(Translator& t, Type type) {
  const std::string_view name = t.name();
  const auto binary = [&](Handler handler) {
    return t.apply(handler, {t.read(1, type), t.read(2, type)});
  };
  if (name == "add" || name == "addc" || name == "min" || name == "max")
    return single_or_pair(t, type);
  if (type.is_pair) return kNoRegister;
  if (name == "and") return binary(bitwise_and());
  if (name == "or") return binary(bitwise_or());
  if (name == "xor") return binary(bitwise_xor());
  if (name == "not") return t.apply(bitwise_xor(), {t.read(1, type), t.constant(~0ull)});
  if (name == "shl") return binary(shift_left());
  if (name == "shr") return binary(shift_right(type));
  if (name == "sub" || name == "subc") return sum(t, type, t.read(1), t.read(2), true);
  if (name == "mul" || name == "mad" || name == "madc") return product(t, type);
  if (name == "div") return binary(divide<false>(type));
  if (name == "rem") return binary(divide<true>(type));
  if (name == "neg" || name == "abs") {
    const Register negated = t.apply(subtract(), {t.constant(0), t.read(1)});
    return name == "neg" ? negated : t.apply(maximum(type), {t.read(1), negated});
  }
  if (name == "dp2a" || name == "dp4a") return dot_product(t, type);
  if (name == "bfe") return extract_field(t, type);
  if (name == "bfi") return insert_field(t);
  if (name == "shf") return funnel_shift(t);
  if (name == "clz") return t.apply(subtract(), {t.constant(type.bits), bit_length(t, type)});
  if (name == "bfind") return find_bit(t, type);
  if (name == "brev") return reverse_bits(t, type);
  if (name == "lop3") return truth_table(t);
  if (name == "popc") {
    const Handler count = lanewise([](uint64_t value) { return __builtin_popcountll(value); });
    return t.apply(count, {t.apply(extend(type), {t.read(1)})});
  }
  return kNoRegister;
}

}  // namespace

bool translate_integer_arithmetic(Translator& t, Type type) {
  const Register result = result_of(t, type);
  if (result) t.write_result(result);
  return result;
}

}  // namespace emulator::ptx
