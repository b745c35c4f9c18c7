// Correct programs, for test_cuda_cpp.py.
#include <cuda_fp16.h>

#define KERNEL extern "C" __global__ void

#define EXPRESSIONS(name, Type, ...)                                                              \
  KERNEL name(const Type* x, Type* y) {                                                           \
    using T = Type;                                                                               \
    const int count = gridDim.x * blockDim.x, at = blockIdx.x * blockDim.x + threadIdx.x;         \
    const T a = x[at], b = x[count + at], results[] = {__VA_ARGS__};                              \
    for (int row = 0; row < sizeof results / sizeof a; ++row) y[row * count + at] = results[row]; \
  }

KERNEL convert(const half* halves, const float* floats, float* widened, half* narrowed) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  widened[at] = halves[at];
  for (int index = 3 * at; index < 3 * at + 3; ++index) narrowed[index] = floats[index];
}

KERNEL exchange(const int* x, int (*y)[32]) {
  const int lane = threadIdx.x, value = x[lane];
  y[0][lane] = __shfl_xor_sync(~0u, value, 5);
  y[1][lane] = __shfl_down_sync(~0u, value, 3, 8);
  y[2][lane] = __shfl_up_sync(~0u, value, 2);
  y[3][lane] = __shfl_sync(~0u, value, 3, 16);
  y[4][lane] = __ballot_sync(~0u, value % 2);
  y[5][lane] = __syncthreads_count(value > 50);
  // As in TVM's reductions, the lanes must have met again before the mask is read.
  int total = 1;
#pragma unroll 1
  for (int factor = value % 5; factor > 1; --factor) total *= factor;
  const unsigned mask = __activemask();
  for (int distance = 16; distance; distance /= 2) total += __shfl_xor_sync(mask, total, distance);
  y[6][lane] = total;
}

KERNEL count(int* counts) {
  __shared__ int in_block;
  if (threadIdx.x == 0) in_block = 0;
  __syncthreads();
  atomicAdd(&in_block, 1);
  atomicMax(&counts[1], atomicAdd(&counts[0], 1));
  atomicAdd(reinterpret_cast<float*>(&counts[3]), 0.5f);
  __syncthreads();
  if (threadIdx.x == 0) atomicAdd(&counts[2], in_block);
}

// Its pointer is a generic address.
__device__ __noinline__ int element(const int* values, int index) { return values[index]; }

KERNEL dispatch(const int* x, int* y) {
  int squares[16];
  for (int index = 0; index < 16; ++index) squares[index] = x[index] * x[index];
  const int value = x[threadIdx.x];
  int more = -1;
  switch (value % 8) {
    case 0:
      more = element(x, 1) * 2;
      break;
    case 1:
      more = x[2] * 3;
      break;
    case 2:
      more = element(x, 3) * 4;
      break;
    case 3:
      more = x[4] * 5;
      break;
    case 4:
      more = x[5] * 6;
      break;
    case 5:
      more = x[6] * 7;
      break;
  }
  y[threadIdx.x] = element(squares, value * 3 % 16) + more;
}
