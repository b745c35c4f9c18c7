#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

namespace emulator {

// Something that a GPU forbids, or that the emulator does not know. The message is a noun phrase,
// since it follows "The emulator caught".
struct Fault {
  std::string message;
};

[[noreturn, gnu::cold, gnu::noinline]] inline void fail(
    std::initializer_list<std::string_view> parts) {
  Fault fault;
  for (std::string_view part : parts) fault.message += part;
  throw fault;
}

}  // namespace emulator
