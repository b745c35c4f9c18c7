// Float arithmetic. An .approx instruction gives the host's result, which is within its error
// bound.
#include "floating.h"

#include <fenv.h>

#include "lanewise.h"

namespace emulator::ptx {
namespace {

// A GPU's f32 arithmetic gives only one NaN.
float canonical(float value) { return value != value ? from_bits<float>(0x7fffffff) : value; }
double canonical(double value) { return value; }
float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
double fused(double a, double b, double c) { return __builtin_fma(a, b, c); }
float root(float value) { return __builtin_sqrtf(value); }
double root(double value) { return __builtin_sqrt(value); }

uint64_t sign_bit(Type type) { return 1ull << (type.bits - 1); }

// A NaN loses to a number unless `keeps_nan`, and -0 is less than +0.
template <bool IsMaximum>
Handler extremum(Type type) {
  return for_float(type, [](auto zero) {
    using T = decltype(zero);
    return lanewise([](T a, T b, uint32_t keeps_nan) {
      const T tie = from_bits<T>(IsMaximum ? to_bits(a) & to_bits(b) : to_bits(a) | to_bits(b));
      const T number = a == b ? tie : (IsMaximum ? a > b : a < b) | (b != b) ? a : b;
      return canonical((keeps_nan != 0) & ((a != a) | (b != b)) ? a + b : number);
    });
  });
}

Handler transcendental(std::string_view name) {
  if (name == "ex2") return lanewise([](float a) { return canonical(__builtin_exp2f(a)); });
  if (name == "lg2") return lanewise([](float a) { return canonical(__builtin_log2f(a)); });
  if (name == "sin") return lanewise([](float a) { return canonical(__builtin_sinf(a)); });
  if (name == "cos") return lanewise([](float a) { return canonical(__builtin_cosf(a)); });
  if (name == "tanh") return lanewise([](float a) { return canonical(__builtin_tanhf(a)); });
  return nullptr;
}

Handler arithmetic(std::string_view name, Type type) {
  return for_float(type, [name](auto zero) -> Handler {
    using T = decltype(zero);
    if (name == "add") return lanewise([](T a, T b) { return canonical(a + b); });
    if (name == "sub") return lanewise([](T a, T b) { return canonical(a - b); });
    if (name == "mul") return lanewise([](T a, T b) { return canonical(a * b); });
    if (name == "div") return lanewise([](T a, T b) { return canonical(a / b); });
    if (name == "fma" || name == "mad")
      return lanewise([](T a, T b, T c) { return canonical(fused(a, b, c)); });
    if (name == "rcp") return lanewise([](T a) { return canonical(1 / a); });
    if (name == "sqrt") return lanewise([](T a) { return canonical(root(a)); });
    if (name == "rsqrt") return lanewise([](T a) { return canonical(T(1 / root(double{a}))); });
    return nullptr;
  });
}

class Operation {
 public:
  Operation(Translator& t, Type type) : t_(t), type_(type), name_(t.name()) {
    const bool is_fused = name_ == "fma" || name_ == "mad";
    const bool is_basic = is_fused || name_ == "add" || name_ == "sub" || name_ == "mul";
    is_flushed_ = t.take("ftz");
    if (name_ == "min" || name_ == "max") {
      arity_ = t.operand_count() == 4 ? 3 : 2;
      keeps_nan_ = t.take("NaN");
    } else if (is_basic) {
      arity_ = is_fused ? 3 : 2;
      rounding_ = take_rounding(t);
      is_saturated_ = t.take("sat");
      is_relu_ = is_fused && t.take("relu");
    } else if (name_ == "div" || name_ == "rcp" || name_ == "sqrt") {
      arity_ = name_ == "div" ? 2 : 1;
      is_approximate_ = t.take("approx");
      if (!is_approximate_ && !(name_ == "div" && t.take("full"))) rounding_ = take_rounding(t);
    } else if (name_ != "neg" && name_ != "abs") {
      is_approximate_ = t.take_required({"approx"}) == 0;
    }
    if (type.bits == 16 && rounding_ > kNearest) t.unknown();
  }

  // The result for the values that start at this bit of the operands.
  Register result(int shift) {
    Register values[3] = {};
    for (int index = 0; index < arity_; ++index) {
      Register value = t_.read(index + 1, type_);
      if (shift) value = t_.apply(extract_bits(), {value, t_.constant(shift)});
      values[index] = is_flushed_ ? flush(t_, value, type_) : value;
    }
    if (name_ == "neg") return t_.apply(bitwise_xor(), {values[0], t_.constant(sign_bit(type_))});
    if (name_ == "abs") return t_.apply(bitwise_and(), {values[0], t_.constant(~sign_bit(type_))});
    for (int index = 0; index < arity_; ++index) values[index] = widen(t_, values[index], type_);
    Register value = compute(values[0], values[1], values[2]);
    value = clamp(t_, value, type_, is_saturated_, is_relu_);
    if (type_.bits == 16) value = narrow(t_, value, type_, kNearest);
    return is_flushed_ ? flush(t_, value, type_) : value;
  }

 private:
  Translator& t_;
  const Type type_;
  const std::string_view name_;
  int arity_ = 1;
  Rounding rounding_ = kUnstated;
  bool is_flushed_, is_saturated_ = false, is_relu_ = false, keeps_nan_ = false,
                    is_approximate_ = false;

  Register compute(Register a, Register b, Register c) {
    if (name_ == "min" || name_ == "max") {
      const Handler handler = name_ == "max" ? extremum<true>(type_) : extremum<false>(type_);
      const Register value = t_.apply(handler, {a, b, t_.constant(keeps_nan_)});
      return c ? t_.apply(handler, {value, c, t_.constant(keeps_nan_)}) : value;
    }
    if (const Handler handler = transcendental(name_); handler && type_.bits < 64) {
      return t_.apply(handler, {a});
    }
    if (c && type_.bits == 16) {  // In f32 it would be rounded twice.
      const auto wide = [&](Register value) { return f32_to_f64(t_, value); };
      return f64_to_odd_f32(t_, t_.apply(arithmetic(name_, kF64), {wide(a), wide(b), wide(c)}));
    }
    if (is_approximate_ && name_ == "div") {  // Unlike a / b, this gives 0 for a huge b.
      const Register reciprocal = flush(t_, t_.apply(arithmetic("rcp", type_), {b}), type_);
      return t_.apply(arithmetic("mul", type_), {a, reciprocal});
    }
    if (is_approximate_ && is_flushed_ && type_.bits == 64) {  // These use only the upper word.
      const auto upper = [&](Register value) {
        return t_.apply(bitwise_and(), {value, t_.constant(~0ull << 32)});
      };
      return upper(t_.apply(arithmetic(name_, type_), {upper(a)}));
    }
    const Register value = t_.apply(arithmetic(name_, type_), {a, b, c});
    round_last_op(t_, rounding_);
    return value;
  }
};

Register copy_sign(Translator& t, Type type) {
  const Register sign = t.apply(bitwise_and(), {t.read(1, type), t.constant(sign_bit(type))});
  const Register magnitude = t.apply(bitwise_and(), {t.read(2, type), t.constant(~sign_bit(type))});
  return t.apply(bitwise_or(), {sign, magnitude});
}

}  // namespace

Rounding take_rounding(Translator& t) { return Rounding(t.take_any({"rn", "rz", "rm", "rp"})); }

void round_last_op(Translator& t, Rounding rounding) {
  if (rounding <= kNearest) return;
  MicroOp& op = t.last_op();
  op.immediate = rounding == kTowardZero ? FE_TOWARDZERO
                 : rounding == kDown     ? FE_DOWNWARD
                                         : FE_UPWARD;
  op.inner = op.handler;
  op.handler = [](const MicroOp& op, Warp& warp) {
    fesetround(op.immediate);
    op.inner(op, warp);
    fesetround(FE_TONEAREST);
  };
}

Register flush(Translator& t, Register value, Type type) {
  const uint64_t exponent = type.bits == 64              ? 0x7ffull << 52
                            : type.bits == 32            ? 0xff << 23
                            : type.kind == Type::kBfloat ? 0xff << 7
                                                         : 0x1f << 10;
  const Handler handler = lanewise([](uint64_t value, uint64_t exponent, uint64_t sign) {
    return value & exponent ? value : value & sign;
  });
  return t.apply(handler, {value, t.constant(exponent), t.constant(sign_bit(type))});
}

Register clamp(Translator& t, Register value, Type type, bool is_saturated, bool is_relu) {
  if (is_relu) return t.apply(extremum<true>(type), {value, t.constant(0), t.constant(true)});
  if (!is_saturated) return value;
  const Handler handler = for_float(type, [](auto zero) {
    using T = decltype(zero);
    return lanewise([](T a) { return a > 1 ? T{1} : a > 0 ? a : T{0}; });
  });
  return t.apply(handler, {value});
}

bool translate_float_arithmetic(Translator& t, Type type) {
  if (t.name() == "copysign") return t.write_result(copy_sign(t, type)), true;
  Operation operation(t, type);
  const Register low = operation.result(0);
  t.write_result(type.is_pair ? t.apply(insert_bits(), {low, operation.result(16), t.constant(16)})
                              : low);
  return true;
}

}  // namespace emulator::ptx
