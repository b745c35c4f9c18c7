// The bundle's sample: inputs, ONNX Runtime's outputs, and the limits that `harness verify`
// measured.
#pragma once

#include "json.h"
#include "npy.h"

namespace harness {

struct Comparison {
  std::string name;
  double max_error = 0;
  double tolerance_used = 0;  // The largest error, as a share of what is allowed at its place.
  std::string fault;          // Empty if it matches.
};

class Sample {
 public:
  explicit Sample(const std::filesystem::path& folder);

  std::vector<Array> inputs() const;
  std::vector<std::string> warnings() const;
  std::vector<Comparison> compare(const std::vector<Array>& outputs) const;

 private:
  Array array(const char* kind, size_t number) const;
  Comparison compare(size_t output, const Array& actual) const;
  std::string systematic_error(size_t output, const Array& expected,
                               const std::vector<double>& errors) const;

  std::filesystem::path folder_;
  Json index_;
};

}  // namespace harness
