// A forked child has none of its parent's other threads, and any lock that they held stays held.
// So what those threads could have been using is abandoned in the child, and made anew.
#pragma once

#include <pthread.h>

#include <atomic>
#include <mutex>

namespace harness {

// Counts the forks that led to this process.
inline std::atomic<unsigned> fork_generation{0};

// Held while loading changes what the process shares: TVM's registries, the dynamic loader and our
// caches. A fork waits for it, so nothing that holds it may call back into Python.
inline std::mutex& loading_mutex() {
  static std::mutex* const mutex = [] {
    pthread_atfork([] { loading_mutex().lock(); }, [] { loading_mutex().unlock(); },
                   [] { ++fork_generation, loading_mutex().unlock(); });
    return new std::mutex;
  }();
  return *mutex;
}

// A T of this process's own. Those of its ancestors are never touched again.
template <class T>
class PerProcess {
 public:
  PerProcess() { loading_mutex(); }  // From here on, forks are counted.
  PerProcess(const PerProcess&) = delete;
  ~PerProcess() {
    if (Entry* entry = entry_; entry->generation == fork_generation) delete entry;
  }

  T& get() {
    Entry* entry = entry_;
    if (entry->generation == fork_generation) return entry->value;
    Entry* fresh = new Entry;
    if (!entry_.compare_exchange_strong(entry, fresh)) delete fresh;
    return entry_.load()->value;
  }

 private:
  struct Entry {
    unsigned generation = fork_generation;
    T value;
  };
  std::atomic<Entry*> entry_{new Entry};
};

}  // namespace harness
