// An open file, and its contents mapped into memory.
#pragma once

#include <sys/stat.h>

#include <string>
#include <string_view>
#include <utility>

namespace harness {

class File {
 public:
  // It takes the descriptor over. A negative one gives a file that is false.
  explicit File(int descriptor = -1) : descriptor_(descriptor) {}
  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File other) noexcept { return std::swap(descriptor_, other.descriptor_), *this; }
  ~File();

  explicit operator bool() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }
  File duplicate() const;
  struct stat status() const;
  std::string read() const;
  void write(std::string_view content) const;

 private:
  int descriptor_;
};

class Mapping {
 public:
  explicit Mapping(const File& file);
  Mapping(const Mapping&) = delete;
  ~Mapping();

  std::string_view content() const { return content_; }

 private:
  std::string_view content_;
};

// Throws a MachineError with errno's text.
[[noreturn]] void fail_to(const std::string& action);

}  // namespace harness
