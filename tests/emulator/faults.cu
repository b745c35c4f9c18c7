// Kernels that break a rule, and their nearest correct neighbours. `x` has 256 elements.
#define KERNEL(name) extern "C" __global__ void name(int* x)

#define TID threadIdx.x

__device__ void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

KERNEL(past_the_end) { x[256] = 1; }
KERNEL(before_the_start) { x[0] = x[-1]; }
KERNEL(misaligned) { *reinterpret_cast<int2*>(x + 1) = make_int2(x[8], x[9]); }
KERNEL(trapping) { __trap(); }

KERNEL(past_a_shared_array) {
  __shared__ volatile int first[63], second[64];
  second[TID] = 1;
  first[TID] = 1;
}

KERNEL(past_a_local_array) {
  volatile int values[8];
  values[TID % 9] = 1;
}

template <bool SyncsWarp, bool SyncsBlock>
__device__ void pass_on(int* x, int distance) {
  __shared__ volatile int values[64];
  values[TID] = TID;
  if (SyncsWarp) __syncwarp();
  if (SyncsBlock) __syncthreads();
  x[blockIdx.x * 64 + TID] = values[TID ^ distance];
}
KERNEL(lanes_without_a_barrier) { pass_on<false, false>(x, 1); }
KERNEL(lanes_with_a_warp_barrier) { pass_on<true, false>(x, 1); }
KERNEL(warps_with_a_warp_barrier) { pass_on<true, false>(x, 32); }
KERNEL(warps_with_a_barrier) { pass_on<false, true>(x, 32); }

// The thread that overwrites the value is also the last to have read it.
KERNEL(overwriting_what_all_read) {
  __shared__ volatile int value;
  if (TID == 0) value = 1;
  __syncthreads();
  x[blockIdx.x * 64 + TID] = value;
  if (TID == 63) value = 2;
}

KERNEL(neighbouring_bytes) { reinterpret_cast<char*>(x)[2 * TID + blockIdx.x] = TID; }
KERNEL(blocks_that_store_the_same) { x[0] = 7; }
KERNEL(blocks_that_store_their_own) { x[TID] = blockIdx.x; }
KERNEL(a_block_that_reads_another) { x[blockIdx.x * 64 + TID] = x[64 + TID] + 1; }
KERNEL(a_store_among_atomics) {
  if (blockIdx.x + TID) {
    atomicAdd(x, 1);
  } else {
    x[0] = 0;
  }
}

// The barriers differ, so that the compiler cannot merge them.
__device__ void either_barrier(bool which) {
  if (which) {
    asm volatile("bar.sync 0; // One.");
  } else {
    asm volatile("bar.sync 0; // Another.");
  }
}
KERNEL(lanes_at_two_barriers) { either_barrier(TID % 2); }
KERNEL(warps_at_two_barriers) { either_barrier(TID / 32); }
KERNEL(leaving_before_a_barrier) {
  if (TID > 40) return;
  __syncthreads();
  x[blockIdx.x * 64 + TID] = 1;
}

template <int Pending>
__device__ void copy_in_two_groups(int* x) {
  __shared__ int values[2][64];
  for (int group = 0; group < 2; ++group) {
    const unsigned to = __cvta_generic_to_shared(&values[group][TID]);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group;" ::"r"(to),
                 "l"(x + TID)
                 : "memory");
  }
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
  x[128 + blockIdx.x * 64 + TID] = values[0][TID];
}
KERNEL(waiting_for_a_copy) { copy_in_two_groups<1>(x); }
KERNEL(not_waiting_for_a_copy) { copy_in_two_groups<2>(x); }

// These run after `produce`, which writes the first 32 elements.
KERNEL(produce) { x[TID] = 5; }
KERNEL(count) { atomicAdd(x, 1); }
KERNEL(consume) {
  const int constant = x[64 + TID];
  wait_for_earlier_kernels();
  x[32 + TID] = x[TID] + constant;
}
KERNEL(reading_early) {
  const int value = x[TID];
  wait_for_earlier_kernels();
  x[32 + TID] = value;
}
KERNEL(reading_non_coherently) {
  wait_for_earlier_kernels();
  x[32 + TID] = __ldg(x + TID);
}
KERNEL(writing_early) {
  x[32 + TID] = 1;
  wait_for_earlier_kernels();
}
KERNEL(never_waiting) {}
KERNEL(independent) { x[32 + TID] = x[64 + TID]; }

// Each lane takes a sector of its own, and two lanes share each bank.
KERNEL(strided) {
  __shared__ volatile int values[64];
  values[2 * TID] = x[8 * TID];
}
