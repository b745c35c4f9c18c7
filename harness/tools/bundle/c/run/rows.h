// Matching ranked rows as sets: scores that nearly tie come out in either order.
#pragma once

#include "npy.h"

namespace harness {

struct RankedOutput {
  Array actual, expected, largest;
};

// Puts the actual rows in the expected order, if they match as a set. A row is made of one row of
// each output, and there are `rows` in each ranking. `scores` marks each ranking's sorted columns.
void match_rows(std::vector<RankedOutput>& outputs, size_t rows, const Array& scores);

}  // namespace harness
