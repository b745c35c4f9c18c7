// Tensors over memory that something else owns, and results whose memory is reused.
#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "spec.h"

namespace harness {

using Storage = ffi::Tensor;  // Of bytes.

constexpr DLDevice kHost{kDLCPU, 0};
constexpr DLDataType kByte{kDLUInt, 8, 1};

Storage allocate(DLDevice device, size_t bytes);

// `owner` lives as long as the tensor.
template <class Owner>
ffi::Tensor view(ffi::ShapeView shape, DLDataType dtype, const void* data, DLDevice device,
                 Owner owner) {
  struct Holder {
    const void* data;
    Owner owner;
    void AllocData(DLTensor* tensor) { tensor->data = const_cast<void*>(data); }
    void FreeData(DLTensor*) {}
  };
  return ffi::Tensor::FromNDAlloc(Holder{data, std::move(owner)}, shape, dtype, device);
}

template <class Owner>
ffi::Tensor view(const Spec& spec, const void* data, DLDevice device, Owner owner) {
  return view(spec.shape, spec.dtype, data, device, std::move(owner));
}

ffi::Tensor empty(const Spec& spec, DLDevice device);

// Buffers of one size that callers have dropped. On the host, fresh pages cost more than the kernel
// that fills them, and on a GPU, freeing waits for the whole device. It has no lock, since a result
// may be dropped in a forked child.
class Spares : public std::enable_shared_from_this<Spares> {
 public:
  ~Spares();
  // Null if there is none.
  Storage take();
  // The storage comes back here when the last user of the tensor drops it.
  ffi::Tensor lend(const Spec& spec, Storage storage, DLDevice device);

 private:
  void put(Storage storage);
  std::array<std::atomic<Storage*>, 2> slots_{};
};

// A smaller result is copied into a new tensor.
constexpr size_t kWorthLending = 256 << 10;

}  // namespace harness
