// Moves between registers.
#include "lanewise.h"
#include "translator.h"

namespace emulator::ptx {

Handler select() {
  return lanewise([](uint64_t a, uint64_t b, uint64_t predicate) { return predicate & 1 ? a : b; });
}

Handler extend(Type from) {
  const auto make = [](auto zero) { return lanewise([](decltype(zero) value) { return value; }); };
  if (from.bits == 8) return from.is_signed() ? make(int8_t{}) : make(uint8_t{});
  return for_integer(from, make);
}

Handler extract_bits() {
  return lanewise([](uint64_t value, uint64_t shift) { return value >> (shift & 63); });
}

Handler insert_bits() {
  return lanewise([](uint64_t low, uint64_t high, uint64_t shift) {
    return low ^ (((low >> (shift & 63)) ^ high) << (shift & 63));
  });
}

namespace {

void move(Translator& t) {
  const Type type = t.take_type();
  const Operand &to = t.operand(0), &from = t.operand(1);
  if (const int count = to.items.size()) {
    const Register whole = t.read(from, type);
    for (int part = 0; part < count; ++part) {
      t.write(to.items[part],
              t.apply(extract_bits(), {whole, t.constant(part * type.bits / count)}));
    }
  } else if (const int count = from.items.size()) {
    const Type part_type{Type::kBits, type.bits / count};
    Register whole = t.read(from.items[0], part_type);
    for (int part = 1; part < count; ++part) {
      const Register high = t.read(from.items[part], part_type);
      whole = t.apply(insert_bits(), {whole, high, t.constant(part * part_type.bits)});
    }
    t.write(to, whole);
  } else {
    t.write(to, t.read(from, type));
  }
}

void convert_address(Translator& t) {
  constexpr Space kSpaces[] = {Space::kGlobal, Space::kGlobal, Space::kShared, Space::kLocal,
                               Space::kParameter};
  const uint64_t window =
      window_of(kSpaces[t.take_required({"global", "const", "shared", "local", "param"})]);
  t.take_required({"u64"});
  t.write_result(t.apply(add(), {t.read(1), t.constant(t.take("to") ? -window : window)}));
}

uint32_t permute(uint32_t a, uint32_t b, uint32_t selectors) {
  const uint64_t bytes = uint64_t{b} << 32 | a;
  uint32_t result = 0;
  for (int position = 0; position < 4; ++position, selectors >>= 4) {
    const auto byte = static_cast<int8_t>(bytes >> 8 * (selectors & 7));
    result |= uint32_t{static_cast<uint8_t>(selectors & 8 ? byte >> 7 : byte)} << 8 * position;
  }
  return result;
}

}  // namespace

bool translate_data_movement(Translator& t) {
  if (t.name() == "mov") {
    move(t);
  } else if (t.name() == "cvta") {
    convert_address(t);
  } else if (t.name() == "selp") {
    const Type type = t.take_type();
    t.write_result(t.apply(select(), {t.read(1, type), t.read(2, type), t.read(3, kPredicate)}));
  } else if (t.name() == "prmt" && t.take("b32")) {
    const Handler handler =
        lanewise([](uint32_t a, uint32_t b, uint32_t c) { return permute(a, b, c); });
    t.write_result(t.apply(handler, {t.read(1), t.read(2), t.read(3)}));
  } else {
    return false;
  }
  return true;
}

}  // namespace emulator::ptx
