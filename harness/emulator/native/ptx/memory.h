// The memory that a launch can reach. Every access is checked for bounds, alignment and races.
#pragma once

#include <memory>
#include <vector>

#include "../footprint.h"
#include "races.h"
#include "traffic.h"
#include "warp.h"

namespace emulator::ptx {

// What one lane loads or stores.
struct Payload {
  alignas(32) char bytes[32];

  template <class T>
  T get(int index) const {
    T value;
    __builtin_memcpy(&value, bytes + index * sizeof value, sizeof value);
    return value;
  }
  template <class T>
  void set(int index, T value) {
    __builtin_memcpy(bytes + index * sizeof value, &value, sizeof value);
  }
};

// One instruction's accesses: `size` bytes for each of `lanes`.
struct Request {
  Request(const MicroOp& op, const Warp& warp, Register base, int size)
      : bases(warp.registers[base]),
        offset(op.immediate),
        space(op.space),
        size(size),
        first_thread(warp.first_thread),
        lanes(warp.active),
        early(warp.early),
        is_non_coherent(op.is_non_coherent) {}

  const Lanes& bases;
  int64_t offset;
  Space space;
  int size, first_thread;
  LaneMask lanes, early;
  bool is_non_coherent;
};

class Memory {
 public:
  struct Layout {
    std::vector<Range> global, shared;
    std::vector<char> parameters;
    size_t local_bytes, thread_count;
    bool starts_early;
  };

  // `traffic` may be null, which is faster.
  Memory(const Layout& layout, Footprint& footprint, Traffic* traffic);
  ~Memory();

  Order& order() { return order_; }
  void start_block();

  void load(const Request& request, Payload* to);
  void store(const Request& request, const Payload* from);
  void locate_atomics(const Request& request, char** places);

  // A cp.async lands as late as it may: when its thread waits for it.
  void start_copies(const Request& to, const Request& from, const Lanes& source_sizes);
  void commit_copies(const Warp& warp);
  void finish_copies(const Warp& warp, uint64_t pending_groups);

 private:
  enum class Access { kLoad, kStore, kAtomic, kStartCopy, kFinishCopy };
  struct Page;
  struct Region;
  struct Copy;

  const Layout& layout_;
  Footprint& footprint_;
  Traffic* const traffic_;
  Order order_;
  std::vector<Region> regions_[2];  // Global and shared.
  Region* last_region_[2];
  std::vector<char> private_[2];  // Local memory and parameters, thread after thread.
  size_t private_bytes_[2];
  std::vector<std::vector<Copy>> copies_;   // For each warp.
  std::vector<uint64_t> committed_groups_;  // For each thread.

  template <Access kAccess>
  char* locate(const Request& request, int lane, const Payload* value = nullptr);
  template <Access kAccess>
  char* locate(Space space, uint64_t address, int size, int thread, bool is_early,
               const Payload* value);
  template <Access kAccess>
  void check(Cell& cell, int thread, bool is_shared, bool is_unchanged);
  Region& find_region(Space space, uint64_t address, int size, int thread);
  Page& prepare_page(Region& region, uint64_t address, int size, bool is_shared);
  [[noreturn]] void report_race(const char* verb, Stamp earlier, const char* earlier_verb,
                                int thread, bool is_shared) const;
  void count(const Request& request, bool is_store);
};

}  // namespace emulator::ptx
