// The stages that float instructions share. 16-bit floats are computed as f32.
#pragma once

#include "translator.h"

namespace emulator::ptx {

// In the order of .rn, .rz, .rm and .rp.
enum Rounding { kUnstated = -1, kNearest, kTowardZero, kDown, kUp };
Rounding take_rounding(Translator& t);
// Makes the last micro-op round in this way.
void round_last_op(Translator& t, Rounding rounding);

// Flushes a subnormal to zero, for .ftz.
Register flush(Translator& t, Register value, Type type);
// From 16 bits to f32. Wider values stay as they are.
Register widen(Translator& t, Register value, Type type);
// From f32 to 16 bits.
Register narrow(Translator& t, Register value, Type type, Rounding rounding);
Register f32_to_f64(Translator& t, Register value);
// Rounds to odd, so that a later rounding to 16 bits gives what a single one would.
Register f64_to_odd_f32(Translator& t, Register value);
// To [0, 1] for .sat, and to [0, inf] for .relu. The value is an f32 or an f64.
Register clamp(Translator& t, Register value, Type type, bool is_saturated, bool is_relu);

}  // namespace emulator::ptx
