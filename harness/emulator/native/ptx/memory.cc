#include "memory.h"

#include <algorithm>
#include <cstring>

#include "../fault.h"

namespace emulator::ptx {
namespace {

constexpr char kUninitialised = '\xff';  // NaN in every float type.
constexpr const char* kSpaceNames[] = {"global", "shared", "local", "parameter"};

struct Address {
  Space space;
  uint64_t value;
};

inline Address address_of(const Request& request, int lane) {
  const uint64_t value = request.bases[lane] + request.offset;
  if (request.space == Space::kGlobal) return {Space::kGlobal, value};
  if (request.space != Space::kGeneric) return {request.space, static_cast<uint32_t>(value)};
  const auto space = static_cast<Space>(value >> kWindowShift);
  return space < Space::kGeneric ? Address{space, value - window_of(space)}
                                 : Address{Space::kGlobal, value};
}

// A copy of constant size is one instruction, and one of any other size is a call.
inline void copy_bytes(void* to, const void* from, int size) {
  if (size == 16) return void(std::memcpy(to, from, 16));
  if (size == 8) return void(std::memcpy(to, from, 8));
  if (size == 4) return void(std::memcpy(to, from, 4));
  if (size == 2) return void(std::memcpy(to, from, 2));
  std::memcpy(to, from, size);
}

[[noreturn, gnu::cold, gnu::noinline]] void report(const char* what, Space space, int size,
                                                   int thread, std::string_view more = "") {
  fail({what, " of ", std::to_string(size), " bytes to ", kSpaceNames[static_cast<int>(space)],
        " memory by thread ", std::to_string(thread), more});
}

}  // namespace

// The cells of a page are as large as the smallest access to it so far.
struct Memory::Page {
  int cell_shift = 64;
  std::vector<Cell> cells;
  Footprint::Page* footprint = nullptr;
};

struct Memory::Region {
  Range range;
  char* data;
  std::vector<Page> pages;
  std::vector<char> storage;  // For shared memory.

  bool holds(uint64_t address, int size) const {
    return address - range.start < range.size && address - range.start + size <= range.size;
  }
  Page& page_at(uint64_t address) { return pages[address / kPageSize - range.start / kPageSize]; }
};

struct Memory::Copy {
  Payload payload;
  uint64_t address, group;
  int size, thread;
};

Memory::Memory(const Layout& layout, Footprint& footprint, Traffic* traffic)
    : layout_(layout),
      footprint_(footprint),
      traffic_(traffic),
      private_bytes_{layout.local_bytes, layout.parameters.size()},
      copies_((layout.thread_count + kWarpSize - 1) / kWarpSize),
      committed_groups_(layout.thread_count) {
  for (bool is_shared : {false, true}) {
    const std::vector<Range>& ranges = is_shared ? layout.shared : layout.global;
    regions_[is_shared].resize(ranges.size() +
                               1);  // The last is empty, so that there always is one.
    Region* region = last_region_[is_shared] = regions_[is_shared].data();
    for (const Range& range : ranges) {
      region->range = range;
      region->pages.resize(range.size / kPageSize + 2);
      if (is_shared) region->storage.resize(range.size);
      region->data = is_shared ? region->storage.data() : reinterpret_cast<char*>(range.start);
      ++region;
    }
  }
  private_[0].resize(layout.thread_count * layout.local_bytes);
  for (size_t thread = 0; thread < layout.thread_count; ++thread) {
    private_[1].insert(private_[1].end(), layout.parameters.begin(), layout.parameters.end());
  }
}

Memory::~Memory() = default;

[[gnu::noinline]] Memory::Region& Memory::find_region(Space space, uint64_t address, int size,
                                                      int thread) {
  const bool is_shared = space == Space::kShared;
  for (Region& region : regions_[is_shared]) {
    if (region.holds(address, size)) return *(last_region_[is_shared] = &region);
  }
  for (const Region& region : regions_[is_shared]) {
    const auto offset = static_cast<int64_t>(address - region.range.start);
    if (region.range.size && offset + kPageSize < region.range.size + 2 * kPageSize) {
      report("an out-of-bounds access", space, size, thread,
             ", at byte " + std::to_string(offset) + " of " + std::to_string(region.range.size));
    }
  }
  report("an out-of-bounds access", space, size, thread);
}

[[gnu::noinline]] Memory::Page& Memory::prepare_page(Region& region, uint64_t address, int size,
                                                     bool is_shared) {
  Page& page = region.page_at(address);
  const int shift = __builtin_ctz(size);
  std::vector<Cell> cells(kPageSize >> shift);
  for (size_t index = 0; !page.cells.empty() && index < cells.size(); ++index) {
    cells[index] = page.cells[index >> (page.cell_shift - shift)];
  }
  page.cells = std::move(cells);
  page.cell_shift = shift;
  if (!is_shared) page.footprint = &footprint_.page_at(address);
  return page;
}

[[gnu::cold, gnu::noinline]] void Memory::report_race(const char* verb, Stamp earlier,
                                                      const char* earlier_verb, int thread,
                                                      bool is_shared) const {
  const std::string ours = "thread " + std::to_string(thread) + " " + verb;
  if (earlier & kInFlight)
    fail({"an access before cp.async.wait_group: ", ours,
          " shared memory that a copy is still filling"});
  if (order_.is_from_earlier_block(earlier)) {
    fail({"a race between blocks: ", ours, " global memory that another block ", earlier_verb});
  }
  const int other = earlier & kThreadBits;
  fail({"a race in ", kSpaceNames[is_shared], " memory: ", ours, " what ",
        other == thread ? "another thread" : "thread " + std::to_string(other), " ", earlier_verb,
        ", with no barrier between them"});
}

template <Memory::Access kAccess>
[[gnu::always_inline]] inline void Memory::check(Cell& cell, int thread, bool is_shared,
                                                 bool is_unchanged) {
  if (kAccess == Access::kFinishCopy) return void(cell.write = order_.stamp(thread));
  constexpr const char* kVerb = kAccess == Access::kLoad ? "reads" : "writes";
  // Writes commute if both are atomic, or if they store the same value.
  const bool commutes = kAccess == Access::kAtomic ? cell.write & kAtomicStamp : is_unchanged;
  if (cell.write & kInFlight || !(order_.precedes(cell.write, thread, is_shared) || commutes)) {
    report_race(kVerb, cell.write, "writes", thread, is_shared);
  }
  if (kAccess == Access::kLoad)
    return void(cell.read = order_.joined(cell.read, thread, is_shared));
  if (!order_.precedes(cell.read, thread, is_shared))
    report_race(kVerb, cell.read, "reads", thread, is_shared);
  cell.write = order_.joined(cell.write, thread, is_shared) & ~kAtomicStamp;
  if (kAccess == Access::kAtomic) cell.write |= kAtomicStamp;
  if (kAccess == Access::kStartCopy) cell.write |= kInFlight;
}

template <Memory::Access kAccess>
[[gnu::always_inline]] inline char* Memory::locate(Space space, uint64_t address, int size,
                                                   int thread, bool is_early,
                                                   const Payload* value) {
  if (address & (size - 1)) report("a misaligned access", space, size, thread);
  if (space >= Space::kLocal) {
    const int index = space == Space::kParameter;
    if (address + size > private_bytes_[index])
      report("an out-of-bounds access", space, size, thread);
    return &private_[index][thread * private_bytes_[index] + address];
  }
  const bool is_shared = space == Space::kShared;
  Region* region = last_region_[is_shared];
  if (!region->holds(address, size)) region = &find_region(space, address, size, thread);
  char* const data = region->data + (address - region->range.start);
  Page* page = &region->page_at(address);
  if (__builtin_ctz(size) < page->cell_shift)
    page = &prepare_page(*region, address, size, is_shared);

  if (!is_shared) {
    if (is_early && kAccess != Access::kLoad)
      report("a write", space, size, thread, " before griddepcontrol.wait");
    if (is_early) page->footprint->mark(Footprint::kEarlyRead, address, size);
    page->footprint->mark(kAccess == Access::kLoad     ? Footprint::kRead
                          : kAccess == Access::kAtomic ? Footprint::kAtomic
                                                       : Footprint::kWrite,
                          address, size);
  }
  Cell* const cells = &page->cells[address % kPageSize >> page->cell_shift];
  const int cell_size = 1 << page->cell_shift;
  for (int index = 0, offset = 0; offset < size; ++index, offset += cell_size) {
    const bool is_unchanged = kAccess == Access::kStore &&
                              !order_.precedes(cells[index].write, thread, is_shared) &&
                              !(cells[index].write & kAtomicStamp) &&
                              !std::memcmp(data + offset, value->bytes + offset, cell_size);
    check<kAccess>(cells[index], thread, is_shared, is_unchanged);
  }
  return data;
}

template <Memory::Access kAccess>
[[gnu::always_inline]] inline char* Memory::locate(const Request& request, int lane,
                                                   const Payload* value) {
  const Address address = address_of(request, lane);
  // ptxas may move an ld.global.nc above the wait.
  const bool is_early =
      (request.early >> lane & 1) || (request.is_non_coherent && layout_.starts_early);
  return locate<kAccess>(address.space, address.value, request.size, request.first_thread + lane,
                         is_early, value);
}

void Memory::start_block() {
  for (std::vector<Copy>& copies : copies_) {  // The last block may have left some in flight.
    for (const Copy& copy : copies) {
      locate<Access::kFinishCopy>(Space::kShared, copy.address, copy.size, copy.thread, false,
                                  nullptr);
    }
    copies.clear();
  }
  order_.start_block();
  for (Region& region : regions_[1])
    std::fill(region.storage.begin(), region.storage.end(), kUninitialised);
  std::fill(private_[0].begin(), private_[0].end(), kUninitialised);
}

void Memory::count(const Request& request, bool is_store) {
  if (!traffic_) return;
  Lanes addresses;
  LaneMask global = 0, shared = 0;
  for (int lane : LanesOf{request.lanes}) {
    const Address address = address_of(request, lane);
    addresses[lane] = address.value;
    global |= LaneMask{address.space == Space::kGlobal} << lane;
    shared |= LaneMask{address.space == Space::kShared} << lane;
  }
  traffic_->count_global(addresses, global, is_store);
  traffic_->count_shared(addresses, shared, request.size);
}

// Calls `visit` with a copy of the request. In the common cases its space and size are constants,
// which removes most of the work for each lane.
template <class Visit>
[[gnu::always_inline]] inline void specialise(Request request, Visit visit) {
  if (request.space == Space::kShared && request.size == 16) return visit(request);
  if (request.space == Space::kGlobal && request.size == 16) return visit(request);
  if (request.space == Space::kGlobal) return visit(request);
  visit(request);
}

void Memory::load(const Request& request, Payload* to) {
  specialise(request, [&](const Request& known) __attribute__((always_inline)) {
    for (int lane : LanesOf{known.lanes}) {
      copy_bytes(&to[lane], locate<Access::kLoad>(known, lane), known.size);
    }
  });
  count(request, false);
}

void Memory::store(const Request& request, const Payload* from) {
  for (int lane : LanesOf{request.lanes}) {
    copy_bytes(locate<Access::kStore>(request, lane, &from[lane]), &from[lane], request.size);
  }
  count(request, true);
}

void Memory::locate_atomics(const Request& request, char** places) {
  for (int lane : LanesOf{request.lanes}) places[lane] = locate<Access::kAtomic>(request, lane);
  count(request, true);
}

void Memory::start_copies(const Request& to, const Request& from, const Lanes& source_sizes) {
  Payload payloads[kWarpSize] = {};
  Request whole = from;
  for (int lane : LanesOf{from.lanes}) {
    const uint32_t size = source_sizes[lane];
    if (size == from.size) continue;
    // The rest is filled with zeros, and is not read.
    whole.lanes &= ~(1u << lane);
    const int thread = from.first_thread + lane;
    if (size > from.size) fail({"a cp.async whose source is larger than its destination"});
    if (address_of(from, lane).value % from.size)
      report("a misaligned access", Space::kGlobal, from.size, thread);
    for (uint32_t byte = 0; byte < size; ++byte) {
      payloads[lane].bytes[byte] =
          *locate<Access::kLoad>(Space::kGlobal, address_of(from, lane).value + byte, 1, thread,
                                 from.early >> lane & 1, nullptr);
    }
  }
  load(whole, payloads);
  for (int lane : LanesOf{to.lanes}) {
    const int thread = to.first_thread + lane;
    locate<Access::kStartCopy>(to, lane);
    copies_[thread / kWarpSize].push_back(
        {payloads[lane], address_of(to, lane).value, committed_groups_[thread], to.size, thread});
  }
  count(to, true);
}

void Memory::commit_copies(const Warp& warp) {
  for (int lane : LanesOf{warp.active}) ++committed_groups_[warp.first_thread + lane];
}

void Memory::finish_copies(const Warp& warp, uint64_t pending_groups) {
  std::vector<Copy>& copies = copies_[warp.first_thread / kWarpSize];
  size_t kept = 0;
  for (const Copy& copy : copies) {
    const bool is_waited_for = warp.active >> copy.thread % kWarpSize & 1 &&
                               copy.group + pending_groups < committed_groups_[copy.thread];
    if (is_waited_for) {
      copy_bytes(locate<Access::kFinishCopy>(Space::kShared, copy.address, copy.size, copy.thread,
                                             false, nullptr),
                 &copy.payload, copy.size);
    } else {
      copies[kept++] = copy;
    }
  }
  copies.resize(kept);
}

}  // namespace emulator::ptx
