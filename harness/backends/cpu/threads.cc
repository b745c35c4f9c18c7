// The threads of one loaded library, in place of TVM's pool, which pins its caller, splits loops
// evenly however fast each core is, and spins long after a call has returned.
//
// The caller works too. Each thread starts on its own run of a loop's chunks, so that it finds its
// rows of the last kernel in its cache, and then takes what the others have left.
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace {

struct Environment {  // TVM's TVMParallelGroupEnv.
  void* barrier;
  int32_t chunks;
};
using Body = int (*)(int chunk, Environment*, void* closure);

constexpr uint32_t kChunksAThread = 16, kSpinsBeforeYielding = 2000;

struct alignas(128) Worker {
  uint32_t left;  // Its untaken chunks: the first in the high half, and the end in the low half.
  alignas(128) pthread_t thread;
  char* scratch;
  uint32_t held_in_launch;
  int32_t held;
};

struct {
  Worker* workers;
  int count, started;
  pid_t process;
  Body body;
  void* closure;
  alignas(128) uint32_t launch;
  uint32_t state;
  alignas(128) uint32_t unfinished;
  int status;
} pool;
enum State : uint32_t { kIdle, kRunning, kStopping };

thread_local Worker* self;

template <class T>
T read(const T& shared) {
  return __atomic_load_n(&shared, __ATOMIC_ACQUIRE);
}

template <class T, class Value>
void write(T& shared, Value value) {
  __atomic_store_n(&shared, value, __ATOMIC_RELEASE);
}

void wait_a_moment(uint32_t& spins) {
  if (++spins > kSpinsBeforeYielding) sched_yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

void set_state(State state) {
  write(pool.state, state);
  if (state != kIdle && pool.started) {
    syscall(SYS_futex, &pool.state, FUTEX_WAKE_PRIVATE, INT32_MAX, nullptr, nullptr, 0);
  }
}

// Its owner takes the first chunk, and any other thread the last. -1 where none is left.
int take_chunk(Worker& owner) {
  for (uint32_t left = read(owner.left); left >> 16 < (left & 0xffff);) {
    const uint32_t rest = &owner == self ? left + 0x10000 : left - 1;
    if (__atomic_compare_exchange_n(&owner.left, &left, rest, true, __ATOMIC_ACQ_REL,
                                    __ATOMIC_ACQUIRE)) {
      return &owner == self ? left >> 16 : rest & 0xffff;
    }
  }
  return -1;
}

// A launch cannot end while a chunk is held, so `body` is read only after one is taken.
void work() {
  Environment environment{nullptr, int32_t(pool.count * kChunksAThread)};
  uint32_t done = 0;
  for (int offset = 0; offset < pool.count; ++offset) {
    Worker& owner = pool.workers[(self - pool.workers + offset) % pool.count];
    for (int chunk; (chunk = take_chunk(owner)) >= 0; ++done) {
      if (const int status = pool.body(chunk, &environment, pool.closure)) {
        write(pool.status, status);
      }
    }
  }
  if (done) __atomic_fetch_sub(&pool.unfinished, done, __ATOMIC_ACQ_REL);
}

void* serve(void* worker) {
  self = static_cast<Worker*>(worker);
  for (uint32_t seen = 0, spins = 0, state; (state = read(pool.state)) != kStopping;) {
    if (state == kIdle) {
      syscall(SYS_futex, &pool.state, FUTEX_WAIT_PRIVATE, kIdle, nullptr, nullptr, 0);
    } else if (const uint32_t launch = read(pool.launch); launch != seen) {
      seen = launch, spins = 0;
      work();
    } else {
      wait_a_moment(spins);
    }
  }
  return nullptr;
}

int launch(Body body, void* closure, int) {
  pool.body = body, pool.closure = closure, pool.status = 0;
  if (pool.count == 1) {
    Environment whole{nullptr, 1};
    ++pool.launch;
    return body(0, &whole, closure);
  }
  write(pool.unfinished, pool.count * kChunksAThread);
  // Twice: a late thread may take a chunk at once, and a waiting one must find its own.
  write(pool.launch, pool.launch + 1);
  for (int index = 0; index < pool.count; ++index) {
    write(pool.workers[index].left, index * kChunksAThread << 16 | (index + 1) * kChunksAThread);
  }
  write(pool.launch, pool.launch + 1);
  work();
  for (uint32_t spins = 0; read(pool.unfinished);) wait_a_moment(spins);
  return pool.status;
}

}  // namespace

extern "C" {

// Where the library's kernels look for their launcher. TVM's loader fills it first.
__attribute__((weak)) int (*__TVMBackendParallelLaunch)(Body, void*, int);

// Returns whether the threads and their memory could be had.
bool harness_start_threads(int count, size_t scratch_bytes) {
  __TVMBackendParallelLaunch = launch;
  pool.workers = static_cast<Worker*>(aligned_alloc(alignof(Worker), count * sizeof(Worker)));
  if (!pool.workers) return false;
  pool.count = count, pool.process = getpid();
  bool is_ready = true;
  for (int index = 0; index < count; ++index) {
    pool.workers[index] = {};
    pool.workers[index].scratch = static_cast<char*>(aligned_alloc(64, scratch_bytes + 64));
    is_ready &= pool.workers[index].scratch != nullptr;
  }
  while (is_ready && pool.started < count - 1) {
    Worker& worker = pool.workers[pool.started + 1];
    is_ready = !pthread_create(&worker.thread, nullptr, serve, &worker);
    pool.started += is_ready;
  }
  return is_ready;
}

// Threads wait busily during a call, and sleep between calls.
void harness_set_running(bool is_running) {
  self = pool.workers;
  set_state(is_running ? kRunning : kIdle);
}

// A forked process has none of the threads. Its caller takes all their chunks.
void harness_stop_threads() {
  set_state(kStopping);
  for (int index = 0; index < pool.count; ++index) {
    if (index && index <= pool.started && pool.process == getpid()) {
      pthread_join(pool.workers[index].thread, nullptr);
    }
    free(pool.workers[index].scratch);
  }
  free(pool.workers);
  pool = {};
}

// For kernels: this thread's own memory, from the n-th float on.
__attribute__((visibility("hidden"))) void* harness_scratch(int32_t n) {
  return self->scratch + n * sizeof(float);
}

// For kernels: whether this thread's last call in this launch had the same key, so that what it
// then put in its scratch memory can serve again.
__attribute__((visibility("hidden"))) int32_t harness_holds(int32_t key) {
  const uint32_t launch = read(pool.launch);
  const bool is_held = self->held_in_launch == launch && self->held == key;
  self->held_in_launch = launch, self->held = key;
  return is_held;
}

}  // extern "C"
