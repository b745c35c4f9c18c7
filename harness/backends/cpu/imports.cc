// Linked into each CPU library. Its kernels reach the runtime's threads through pointers that the
// loader sets, so that the library needs no symbol of the runtime. runtime/native/threads.h has
// them.
extern "C" {

void* (*harness_scratch_function)(int);
int (*harness_holds_function)(int);

[[gnu::visibility("hidden")]] void* harness_scratch(int n) { return harness_scratch_function(n); }
[[gnu::visibility("hidden")]] int harness_holds(int key) { return harness_holds_function(key); }

}  // extern "C"
