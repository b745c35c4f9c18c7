// cvt.
#include "floating.h"
#include "lanewise.h"

namespace emulator::ptx {

Register widen(Translator& t, Register value, Type type) {
  if (type.bits != 16) return value;
  return t.apply(type.kind == Type::kBfloat
                     ? lanewise([](uint32_t a) { return bfloat_to_float(a); })
                     : lanewise([](uint32_t a) { return half_to_float(a); }),
                 {value});
}

Register narrow(Translator& t, Register value, Type type, Rounding rounding) {
  const Register nearest =
      t.apply(type.kind == Type::kBfloat ? lanewise([](float a) { return float_to_bfloat(a); })
                                         : lanewise([](float a) { return float_to_half(a); }),
              {value});
  if (rounding <= kNearest) return nearest;
  // Where the nearest value lies on the wrong side, its neighbour is the right one.
  const Handler step = lanewise([](uint32_t bits, float rounded, float exact, int32_t rounding) {
    const bool is_outward = rounding == (exact < 0 ? kDown : kUp);
    const float excess = __builtin_fabsf(rounded) - __builtin_fabsf(exact);
    return is_outward ? bits + (excess < 0) : bits - (excess > 0);
  });
  return t.apply(step, {nearest, widen(t, nearest, type), value, t.constant(rounding)});
}

Register f32_to_f64(Translator& t, Register value) {
  return t.apply(lanewise([](float a) { return double{a}; }), {value});
}

Register f64_to_odd_f32(Translator& t, Register value) {
  const Handler handler = lanewise([](double exact) {
    const float nearest = exact;
    const double excess = __builtin_fabs(nearest) - __builtin_fabs(exact);
    return (to_bits(nearest) - (excess > 0)) | (excess > 0) | (excess < 0);
  });
  return t.apply(handler, {value});
}

namespace {

uint64_t highest(Type type) { return ~0ull >> (64 - type.bits + type.is_signed()); }
int64_t lowest(Type type) { return type.is_signed() ? ~highest(type) : 0; }

Register integer_to_integer(Translator& t, Register value, Type to, Type from) {
  if (t.take("sat")) {
    constexpr Type kS64{Type::kSigned, 64}, kU64{Type::kUnsigned, 64};
    value = t.apply(extend(from), {value});
    if (from.is_signed()) value = t.apply(maximum(kS64), {value, t.constant(lowest(to))});
    if (highest(to) >= highest(from)) return value;
    return t.apply(minimum(from.is_signed() ? kS64 : kU64), {value, t.constant(highest(to))});
  }
  if (to.bits > from.bits) value = t.apply(extend(from), {value});
  const bool is_extended =
      to.bits > from.bits && (to.bits == 64 || to.is_signed() || !from.is_signed());
  return is_extended ? value : t.apply(extend(to), {value});
}

Register round_to_integral(Translator& t, Register value, Type type, Rounding rounding) {
  value = t.apply(type.bits == 64 ? lanewise([](double a) { return __builtin_nearbyint(a); })
                                  : lanewise([](float a) { return __builtin_nearbyintf(a); }),
                  {value});
  round_last_op(t, rounding);
  return value;
}

// It always saturates. NaN gives 0, or the top bit alone where either type has 64 bits.
Register float_to_integer(Translator& t, Register value, Type to, Type from) {
  const Handler handler =
      lanewise([](double a, int64_t lowest, uint64_t highest, uint64_t nan) -> uint64_t {
        if (a != a) return nan;
        if (a <= lowest) return lowest;
        if (a >= highest) return highest;
        return a < 0 ? static_cast<int64_t>(a) : static_cast<uint64_t>(a);
      });
  const uint64_t top_bit = to.is_signed() ? lowest(to) : highest(to) / 2 + 1;
  const uint64_t nan = from.bits == 64 || to.bits == 64 ? top_bit : 0;
  if (from.bits < 64) value = f32_to_f64(t, value);
  return t.apply(handler,
                 {value, t.constant(lowest(to)), t.constant(highest(to)), t.constant(nan)});
}

// To f32 if that is wanted, and otherwise to f64.
Register integer_to_float(Translator& t, Register value, Type to, Type from, Rounding rounding) {
  const Handler handler = for_float(to.bits == 32 ? kF32 : kF64, [from](auto zero) {
    using T = decltype(zero);
    return from.is_signed() || from.bits < 64
               ? lanewise([](int64_t a) { return static_cast<T>(a); })
               : lanewise([](uint64_t a) { return static_cast<T>(a); });
  });
  value = t.apply(handler, {t.apply(extend(from), {value})});
  round_last_op(t, rounding);
  return value;
}

void convert(Translator& t) {
  const Type to = t.take_type(), from = t.take_type();
  if (from.is_pair || (to.is_pair && !to.is_float())) t.unknown();
  if (!to.is_float() && !from.is_float())
    return t.write_result(integer_to_integer(t, t.read(1), to, from));

  const auto integral = Rounding(from.is_float() ? t.take_any({"rni", "rzi", "rmi", "rpi"}) : -1);
  const Rounding rounding = to.is_float() ? take_rounding(t) : kUnstated;
  const bool is_flushed = t.take("ftz"), is_saturated = t.take("sat"),
             is_relu = to.is_float() && t.take("relu");
  if (!to.is_float() && integral == kUnstated) t.unknown();

  const auto converted = [&](size_t position) {
    Register value = t.read(position, from);
    bool is_f64 = from.is_float() ? from.bits == 64 : to.bits != 32;
    if (!from.is_float()) {
      value = integer_to_float(t, value, to, from, rounding);
    } else {
      value = widen(t, is_flushed && from.bits == 32 ? flush(t, value, from) : value, from);
      if (integral != kUnstated) value = round_to_integral(t, value, from, integral);
      if (!to.is_float()) return float_to_integer(t, value, to, from);
    }
    value = clamp(t, value, is_f64 ? kF64 : kF32, is_saturated, is_relu);
    if (to.bits == 64) return is_f64 ? value : f32_to_f64(t, value);
    if (to.bits == 16) return narrow(t, is_f64 ? f64_to_odd_f32(t, value) : value, to, rounding);
    if (is_f64) {
      value = t.apply(lanewise([](double a) { return static_cast<float>(a); }), {value});
      round_last_op(t, rounding);
    }
    return is_flushed ? flush(t, value, to) : value;
  };
  t.write_result(to.is_pair ? t.apply(insert_bits(), {converted(2), converted(1), t.constant(16)})
                            : converted(1));
}

}  // namespace

bool translate_conversion(Translator& t) { return t.name() == "cvt" && (convert(t), true); }

}  // namespace emulator::ptx
