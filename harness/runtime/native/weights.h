// The weights of a model, as the tensors that its libraries take.
#pragma once

#include <map>
#include <memory>

#include "artifact.h"
#include "memory.h"

namespace harness {

class WeightFile;

// On the CPU a large file is mapped, so sessions and processes share its pages.
class Weights {
 public:
  Weights(const Artifact& artifact, DLDevice device);

  const std::vector<ffi::Tensor>& of_build(size_t build) const { return tensors_[build]; }
  // A mapped file that was overwritten in place would give wrong answers, or a bus error.
  void require_unchanged() const;

 private:
  std::string path_;
  std::shared_ptr<const WeightFile> mapped_;
  std::vector<std::vector<ffi::Tensor>> tensors_;
};

}  // namespace harness
