// setp, set and testp.
#include "floating.h"
#include "lanewise.h"

namespace emulator::ptx {
namespace {

// A comparison is the set of relations for which it holds.
enum : uint64_t { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

uint64_t take_relations(Translator& t, Type type) {
  // A name's position, plus one, is its set.
  int position = t.take_any({"lt", "eq", "le", "gt", "ne", "ge"});
  if (position < 0 && !type.is_float())
    position = t.take_required({"lo", "eq", "ls", "hi", "ne", "hs"});
  if (position < 0)
    position = 6 + t.take_required({"num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"});
  return position + 1;
}

Handler compare(Type type) {
  const auto make = [](auto zero) {
    return lanewise([](decltype(zero) a, decltype(zero) b, uint64_t relations) -> uint64_t {
      return (relations & (a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered)) != 0;
    });
  };
  return type.is_float() ? for_float(type, make) : for_integer(type, make);
}

class Comparison {
 public:
  Comparison(Translator& t, Type type)
      : t_(t),
        type_(type),
        relations_(take_relations(t, type)),
        is_flushed_(type.is_float() && t.take("ftz")),
        logic_(t.take_any({"and", "or", "xor"})) {}

  // For the values that start at this bit of the operands.
  Register result(int shift, bool is_inverted = false) {
    const Register relations = t_.constant(is_inverted ? ~relations_ : relations_);
    const Register holds = t_.apply(compare(type_), {value(1, shift), value(2, shift), relations});
    if (logic_ < 0) return holds;
    const Handler logic[] = {bitwise_and(), bitwise_or(), bitwise_xor()};
    return t_.apply(logic[logic_], {holds, t_.read(3, kPredicate)});
  }

 private:
  Translator& t_;
  const Type type_;
  const uint64_t relations_;
  const bool is_flushed_;
  const int logic_;

  Register value(size_t position, int shift) {
    Register value = t_.read(position, type_);
    if (shift) value = t_.apply(extract_bits(), {value, t_.constant(shift)});
    if (is_flushed_) value = flush(t_, value, type_);
    return type_.is_float() ? widen(t_, value, type_) : value;
  }
};

void set_predicate(Translator& t) {
  const Type type = t.take_type();
  Comparison comparison(t, type);
  const Operand& to = t.operand(0);
  const Register first = comparison.result(0);
  if (to.kind != Operand::kPair) return t.write(to, first);
  t.write(to.items[1], type.is_pair ? comparison.result(16) : comparison.result(0, true));
  t.write(to.items[0], first);
}

void set_value(Translator& t) {
  const Type to = t.take_type(), from = t.take_type();
  Comparison comparison(t, from);
  const uint64_t truth = !to.is_float()             ? ~0ull
                         : to.bits == 32            ? to_bits(1.f)
                         : to.kind == Type::kBfloat ? float_to_bfloat(1)
                                                    : float_to_half(1);
  const auto value = [&](int shift) {
    return t.apply(select(), {t.constant(truth), t.constant(0), comparison.result(shift)});
  };
  t.write_result(from.is_pair ? t.apply(insert_bits(), {value(0), value(16), t.constant(16)})
                              : value(0));
}

void test_class(Translator& t) {
  enum : uint32_t { kNormal = 1, kSubnormal = 2, kInfinite = 4, kNan = 8 };  // Zero is normal here.
  constexpr uint32_t kClasses[] = {
      kNormal | kSubnormal, kInfinite, ~kNan, kNan, kNormal, kSubnormal};
  const uint32_t classes = kClasses[t.take_required(
      {"finite", "infinite", "number", "notanumber", "normal", "subnormal"})];
  const Type type = t.take_required({"f32", "f64"}) ? kF64 : kF32;
  const Handler handler = for_float(type, [](auto zero) {
    return lanewise([](decltype(zero) a, uint32_t classes) {
      return (classes & __builtin_fpclassify(kNan, kInfinite, kNormal, kSubnormal, kNormal, a)) !=
             0;
    });
  });
  t.write_result(t.apply(handler, {t.read(1, type), t.constant(classes)}));
}

}  // namespace

bool translate_comparison(Translator& t) {
  if (t.name() == "setp") return set_predicate(t), true;
  if (t.name() == "set") return set_value(t), true;
  if (t.name() == "testp") return test_class(t), true;
  return false;
}

}  // namespace emulator::ptx
