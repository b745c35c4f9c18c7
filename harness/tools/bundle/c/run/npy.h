// Arrays on the host, and numpy's .npy files.
#pragma once

#include <filesystem>
#include <vector>

#include "spec.h"

namespace harness {

struct Array {
  DLDataType dtype;
  std::vector<int64_t> shape;
  std::string data;

  static Array copy_of(const DLTensor& tensor);
  DLTensor tensor() const;
  size_t item_bytes() const { return dtype.bits / 8; }
  size_t size() const { return data.size() / item_bytes(); }
  // Wide enough to hold any 64-bit integer.
  long double operator[](size_t index) const;
  std::string describe() const { return harness::describe(dtype, shape.data(), shape.size()); }
};

Array read_npy(const std::filesystem::path& path);
// The file appears whole, or not at all.
void write_npy(const std::filesystem::path& path, const Array& array);

}  // namespace harness
