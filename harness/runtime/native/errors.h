// Errors are tvm-ffi's, since those keep their kind through the VM, the kernels and Python.
#pragma once

#include <tvm/ffi/error.h>

#include <functional>
#include <sstream>
#include <string>
#include <string_view>

namespace harness {

namespace ffi = tvm::ffi;

// A bad value's kind goes on with its check's kind and node: "harness.InputError:index:NODE".
constexpr std::string_view kInputError = "harness.InputError";
constexpr std::string_view kMachineError = "harness.MachineError";
constexpr std::string_view kMemoryError = "MemoryError";

using Warn = std::function<void(const std::string&)>;

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(std::string_view kind, const Parts&... parts) {
  throw ffi::Error(std::string(kind), text(parts...), "");
}

[[noreturn]] inline void damaged(const std::string& path, const std::string& why) {
  fail(kInputError, "The artifact ", path, " is damaged: ", why, ". Copy or compile it again.");
}

}  // namespace harness
