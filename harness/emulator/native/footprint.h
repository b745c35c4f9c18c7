// Which bytes of global memory a launch, a copy or an engine has touched.
#pragma once

#include <cstdint>
#include <map>

namespace emulator {

constexpr uint64_t kPageSize = 4096;

class Footprint {
 public:
  // kEarlyRead is a read that may happen before the kernels ahead of it have finished.
  enum Use { kRead, kWrite, kAtomic, kEarlyRead, kUseCount };

  struct Page {
    uint64_t bits[kUseCount][kPageSize / 64];

    // The bytes lie within one aligned run of 64.
    void mark(Use use, uint64_t address, uint64_t size) {
      bits[use][address % kPageSize / 64] |= ~0ull >> (64 - size) << address % 64;
    }
  };

  Page& page_at(uint64_t address) { return pages_[address / kPageSize]; }
  void mark(Use use, uint64_t address, uint64_t size);
  void add_writes_of(const Footprint& other);
  void clear() { pages_.clear(); }

  // An atomic counts as a read and as a write.
  uint64_t byte_count(Use use) const;
  // Whether the result depends on which of the two runs first.
  bool conflicts_with(const Footprint& other) const;
  bool reads_early_from(const Footprint& writer) const;

 private:
  std::map<uint64_t, Page> pages_;

  template <class Overlap>
  bool any_shared_word(const Footprint& other, Overlap overlap) const;
};

}  // namespace emulator
