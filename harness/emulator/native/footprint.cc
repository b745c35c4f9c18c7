#include "footprint.h"

#include <algorithm>

namespace emulator {
namespace {

constexpr int kWords = kPageSize / 64;

uint64_t changed(const Footprint::Page& page, int word) {
  return page.bits[Footprint::kWrite][word] | page.bits[Footprint::kAtomic][word];
}

}  // namespace

void Footprint::mark(Use use, uint64_t address, uint64_t size) {
  for (const uint64_t end = address + size; address < end;) {
    const uint64_t part = std::min(end - address, 64 - address % 64);
    page_at(address).mark(use, address, part);
    address += part;
  }
}

void Footprint::add_writes_of(const Footprint& other) {
  for (const auto& [number, theirs] : other.pages_) {
    Page& page = pages_[number];
    for (int word = 0; word < kWords; ++word) page.bits[kWrite][word] |= changed(theirs, word);
  }
}

uint64_t Footprint::byte_count(Use use) const {
  uint64_t count = 0;
  for (const auto& [number, page] : pages_) {
    for (int word = 0; word < kWords; ++word) {
      count += __builtin_popcountll(page.bits[use][word] | page.bits[kAtomic][word]);
    }
  }
  return count;
}

template <class Overlap>
bool Footprint::any_shared_word(const Footprint& other, Overlap overlap) const {
  for (const auto& [number, page] : pages_) {
    const auto found = other.pages_.find(number);
    for (int word = 0; found != other.pages_.end() && word < kWords; ++word) {
      if (overlap(page, found->second, word)) return true;
    }
  }
  return false;
}

bool Footprint::conflicts_with(const Footprint& other) const {
  return any_shared_word(other, [](const Page& a, const Page& b, int word) {
    const auto plain = [word](const Page& page) {
      return page.bits[kRead][word] | page.bits[kWrite][word];
    };
    return (changed(a, word) & plain(b)) | (plain(a) & changed(b, word));
  });
}

bool Footprint::reads_early_from(const Footprint& writer) const {
  return any_shared_word(writer, [](const Page& a, const Page& b, int word) {
    return a.bits[kEarlyRead][word] & changed(b, word);
  });
}

}  // namespace emulator
