#include "weights.h"

#include <tvm/runtime/device_api.h>

#include <tuple>

#include "fork.h"

namespace harness {

class WeightFile {
 public:
  // Models in one process share one mapping.
  static std::shared_ptr<const WeightFile> of(const File& file) {
    static auto* const open = new std::map<Version, std::weak_ptr<const WeightFile>>;
    const std::lock_guard lock(loading_mutex());
    for (auto entry = open->begin(); entry != open->end();) {
      entry = entry->second.expired() ? open->erase(entry) : std::next(entry);
    }
    auto& entry = (*open)[version_of(file)];
    auto found = entry.lock();
    if (!found) entry = found = std::make_shared<const WeightFile>(file);
    return found;
  }

  explicit WeightFile(const File& file)
      : file_(file.duplicate()), version_(version_of(file)), mapping_(file) {}

  std::string_view content() const { return mapping_.content(); }
  bool is_unchanged() const { return version_of(file_) == version_; }

 private:
  using Version = std::tuple<dev_t, ino_t, off_t, time_t, long>;
  static Version version_of(const File& file) {
    const struct stat now = file.status();
    return {now.st_dev, now.st_ino, now.st_size, now.st_mtim.tv_sec, now.st_mtim.tv_nsec};
  }

  File file_;
  Version version_;
  Mapping mapping_;
};

Weights::Weights(const Artifact& artifact, DLDevice device) : path_(artifact.path) {
  // A smaller file is copied, since checking it on each call would slow a tiny model.
  constexpr size_t kWorthMapping = 1 << 20;
  std::shared_ptr<const WeightFile> file;
  std::map<std::pair<size_t, size_t>, ffi::Tensor> copies;  // Specialisations share them.
  for (const Build& build : artifact.manifest.builds) {
    auto& tensors = tensors_.emplace_back();
    for (const auto& [offset, spec] : build.weights) {
      if (!file) file = WeightFile::of(artifact.file("weights.bin"));
      const std::string_view content = file->content();
      if (offset > content.size() || spec.bytes > content.size() - offset) {
        damaged(path_, "a weight lies outside weights.bin");
      }
      const bool is_aligned = offset % tvm::runtime::kAllocAlignment == 0;  // Not in format 1.
      if (device.device_type == kDLCPU && is_aligned && content.size() >= kWorthMapping) {
        tensors.push_back(view(spec, &content[offset], device, mapped_ = file));
        continue;
      }
      Storage& copy = copies.try_emplace({offset, spec.bytes}, nullptr).first->second;
      if (!copy.defined()) {
        DLTensor to = *(copy = allocate(device, spec.bytes)).GetDLTensorPtr(), from = to;
        from.data = const_cast<char*>(content.data() + offset), from.device = kHost;
        tvm::runtime::DeviceAPI::Get(device)->CopyDataFromTo(&from, &to, nullptr);
      }
      tensors.push_back(view(spec, copy.data_ptr(), device, copy));
    }
  }
}

void Weights::require_unchanged() const {
  if (mapped_ && !mapped_->is_unchanged()) {
    fail(
        kInputError, "The weights of ", path_, " were overwritten in place while they were in ",
        "use. Load it again. To update an artifact safely, copy it beside the old one and rename.");
  }
}

}  // namespace harness
