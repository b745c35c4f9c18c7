#include "memory.h"

#include <tvm/runtime/device_api.h>

namespace harness {

using tvm::runtime::DeviceAPI;

ffi::Tensor empty(const Spec& spec, DLDevice device) {
  // The host's case is apart, since TVM's lookup of a device takes a lock the first time.
  struct Allocation {
    size_t bytes;
    void AllocData(DLTensor* tensor) {
      constexpr size_t kLine = tvm::runtime::kAllocAlignment;
      if (tensor->device.device_type != kDLCPU) {
        tensor->data = DeviceAPI::Get(tensor->device)->AllocDataSpace(tensor->device, bytes, 0, {});
      } else if (posix_memalign(&tensor->data, kLine, (bytes / kLine + 1) * kLine)) {
        fail(kMemoryError, "Cannot allocate memory: ", bytes, " bytes.");
      }
    }
    void FreeData(DLTensor* tensor) {
      if (tensor->device.device_type == kDLCPU) return std::free(tensor->data);
      DeviceAPI::Get(tensor->device)->FreeDataSpace(tensor->device, tensor->data);
    }
  };
  return ffi::Tensor::FromNDAlloc(Allocation{spec.bytes}, spec.shape, spec.dtype, device);
}

Storage allocate(DLDevice device, size_t bytes) {
  return empty({"", kByte, {int64_t(bytes)}, bytes}, device);
}

Spares::~Spares() {
  for (auto& slot : slots_) delete slot.load();
}

Storage Spares::take() {
  for (auto& slot : slots_) {
    if (const std::unique_ptr<Storage> found{slot.exchange(nullptr)}) return *found;
  }
  return Storage(nullptr);
}

void Spares::put(Storage storage) {
  Storage* extra = new (std::nothrow) Storage(std::move(storage));
  for (auto& slot : slots_) extra = extra ? slot.exchange(extra) : nullptr;
  delete extra;
}

ffi::Tensor Spares::lend(const Spec& spec, Storage storage, DLDevice device) {
  struct Loan {
    Storage storage;
    std::weak_ptr<Spares> spares;
    ~Loan() {
      if (const auto owner = spares.lock()) owner->put(std::move(storage));
    }
  };
  const void* data = storage.data_ptr();
  return view(spec, data, device,
              std::shared_ptr<Loan>(new Loan{std::move(storage), weak_from_this()}));
}

}  // namespace harness
