// The name, type and shape of a tensor.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>

#include <algorithm>
#include <string>

#include "errors.h"

namespace harness {

struct Spec {
  std::string name;
  DLDataType dtype;
  ffi::Shape shape;
  size_t bytes;

  bool fits(const DLTensor& tensor) const {
    return tensor.dtype == dtype && size_t(tensor.ndim) == shape.size() &&
           std::equal(shape.begin(), shape.end(), tensor.shape);
  }
  std::string describe() const;
};

// As in "float32 1x3x640x640".
inline std::string describe(DLDataType dtype, const int64_t* shape, size_t ndim) {
  std::string sizes;
  for (size_t axis = 0; axis < ndim; ++axis) sizes += text(axis ? "x" : "", shape[axis]);
  const std::string type = dtype.code <= kDLBool ? std::string(ffi::DLDataTypeToString(dtype))
                                                 : text("of type code ", int(dtype.code));
  return text(type, " ", ndim ? sizes : "scalar");
}

inline std::string Spec::describe() const {
  return harness::describe(dtype, shape.data(), shape.size());
}

inline char* data_of(const DLTensor& tensor) {
  return static_cast<char*>(tensor.data) + tensor.byte_offset;
}

inline bool is_on_host(const DLTensor& tensor) {
  return tensor.device.device_type == kDLCPU || tensor.device.device_type == kDLCUDAHost;
}

}  // namespace harness
