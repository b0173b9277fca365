// Where each row of 16-bit floats first has its largest value. A block takes one row.
#include "vectors.cuh"

struct Candidate {
  u32 key, index;
};

__device__ inline Candidate best_in_warp(Candidate own) {
  const u32 key = __reduce_max_sync(~0u, own.key);
  return {key, __reduce_min_sync(~0u, own.key == key ? own.index : ~0u)};
}

template <int THREADS>
__global__ void __launch_bounds__(THREADS) argmax(const u16* logits, long long* tokens, int width) {
  constexpr int IN_FLIGHT = 32;
  __shared__ Candidate of_warp[THREADS / 32];
  wait_for_previous_kernel();
  logits += size_t(blockIdx.x) * width;
  Candidate best = {0, 0};
  for (int first = threadIdx.x; first < width; first += IN_FLIGHT * THREADS) {
    u32 largest = 0;  // the key above, and the place in this round below, counted from its end
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      const int index = first + i * THREADS;
      const u32 key = in_order(logits[min(index, width - 1)]);
      largest = max(largest, index < width ? key << 16 | IN_FLIGHT - 1 - i : 0);
    }
    if (largest >> 16 > best.key) best = {largest >> 16, first + (IN_FLIGHT - 1 - (largest & 0xffff)) * THREADS};
  }
  best = best_in_warp(best);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = best;
  __syncthreads();
  best = best_in_warp(of_warp[threadIdx.x % (THREADS / 32)]);
  if (threadIdx.x == 0) tokens[blockIdx.x] = best.index;
}
