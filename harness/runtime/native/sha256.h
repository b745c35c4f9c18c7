#pragma once

#include <string>
#include <string_view>

namespace harness {

// SHA-256 as in FIPS 180-4, in hexadecimal. A bundle must build with a compiler alone, and TVM's
// libraries have none.
std::string sha256(std::string_view content);

}  // namespace harness
