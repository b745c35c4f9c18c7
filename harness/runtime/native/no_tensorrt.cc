// Takes the place of tensorrt.cc where TensorRT's headers are absent.
#include "engine.h"

namespace harness {

OpenEngine tensorrt_engines(const std::string&, const Warn&) {
  return [](const Artifact& artifact, const Region&, const Gpu&) -> Engine {
    fail(kMachineError, artifact.path, " needs TensorRT, and this runtime was built without it. ",
         "Install TensorRT with its headers, and run CMake again, with -DTensorRT_ROOT=FOLDER.");
  };
}

}  // namespace harness
