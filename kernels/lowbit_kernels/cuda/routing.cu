// Sorts tokens by the experts that they chose, and adds up the experts' outputs. The twins are in routing.py.
#include "pointwise.cuh"
#include "routes.cuh"

__device__ inline void copy_row(uint4* to, const uint4* from, int count) {
  constexpr int IN_FLIGHT = 8;
  for (int first = threadIdx.x % 32; first < count; first += IN_FLIGHT * 32) {
    uint4 v[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) v[i] = from[min(first + i * 32, count - 1)];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++)
      if (first + i * 32 < count) to[first + i * 32] = v[i];
  }
}

// The residual, the norm and the router's logits, for few tokens. Each block normalises token blockIdx.y for itself,
// and each warp holds one expert's row of the router, EACH vectors to a lane.
template <class T, int WARPS, int EACH>
__global__ void __launch_bounds__(WARPS * 32)
    score(const Rows input, const uint4* router, uint4* y, u16* logits, int experts) {
  __shared__ uint4 row[EACH * 32];
  release_next_kernel();
  const int lane = threadIdx.x % 32, expert = blockIdx.x * WARPS + threadIdx.x / 32, count = input.count;
  uint4 weights[EACH];
#pragma unroll
  for (int e = 0; e < EACH; e++) weights[e] = stream(router + min(expert, experts - 1) * count + min(lane + 32 * e, count - 1));
  prepare_row<T, T, WARPS * 32, (EACH + WARPS - 1) / WARPS, Activation::none, false, true>(input, blockIdx.y, row,
                                                                                                 blockIdx.x == 0);
  __syncthreads();
  if (blockIdx.x == 0)
    for (int i = threadIdx.x; i < count; i += WARPS * 32) y[blockIdx.y * count + i] = row[i];
  float sum = 0;
#pragma unroll
  for (int e = 0; e < EACH; e++) {
    float x[8], w[8], part = 0;
    unpack_eight<T>(x, lane + 32 * e < count ? row[lane + 32 * e] : uint4{}), unpack_eight<T>(w, weights[e]);
#pragma unroll
    for (int j = 0; j < 8; j++) part += x[j] * w[j];
    sum += part;
  }
  sum = sum_lanes<32>(sum);
  if (lane == 0 && expert < experts) logits[blockIdx.y * experts + expert] = T::write(sum);
}

// A warp takes one token: the `top_k` largest of its logits, and their softmax. Ties go to the lowest index.
// With `renormalise` the softmax is over the chosen logits, and else over all. A lane holds EACH of them.
template <class T, int EACH>
__global__ void __launch_bounds__(32)
    choose(const u16* logits, long long* choices, float* weights, int experts, int top_k, int renormalise) {
  release_next_kernel();
  wait_for_previous_kernel();
  const int lane = threadIdx.x;
  logits += size_t(blockIdx.x) * experts;
  u32 keys[EACH];  // order as the logits do: their 16 bits above, and the index below. Zero is none.
#pragma unroll
  for (int e = 0; e < EACH; e++) {
    const u32 index = lane + 32 * e, bits = logits[min(index, experts - 1)];
    keys[e] = index < experts ? in_order(bits) << 16 | (0xffff - index) : 0;
  }
  auto logit_of = [](u32 key) { return T::read(key >> 16 ^ (key >> 31 ? 0x8000 : 0xffff)); };
  u32 own = 0, bound = ~0u;  // lane k keeps choice k
  for (int k = 0; k < top_k; k++) {
    u32 best = 0;
#pragma unroll
    for (int e = 0; e < EACH; e++) best = max(best, keys[e] <= bound ? keys[e] : 0);
    best = __reduce_max_sync(~0u, best), bound = best - 1;
    if (lane == k) own = best;
  }
  const float top = logit_of(__shfl_sync(~0u, own, 0)), weight = own ? __expf(logit_of(own) - top) : 0;
  float all = 0;
#pragma unroll
  for (int e = 0; e < EACH; e++) all += keys[e] ? __expf(logit_of(keys[e]) - top) : 0;
  const float total = sum_lanes<32>(renormalise ? weight : all);
  if (lane >= top_k) return;
  choices[blockIdx.x * top_k + lane] = 0xffff - (own & 0xffff), weights[blockIdx.x * top_k + lane] = weight / total;
}

// A stable counting sort. The blocks (e, y) share the rows of expert e, and each counts all choices for itself, so
// that none waits for another. Choices of no expert go last. A row of x has `count` vectors.
template <int WARPS>
__global__ void __launch_bounds__(WARPS * 32)
    dispatch(const uint4* x, const long long* choices, uint4* rows, int* places, int* row_experts, Batch* batches,
             int total, int top_k, int count, int batch_size, int batch_count) {
  extern __shared__ int counts[];
  __shared__ int rows_before[WARPS], batches_before[WARPS], own_rows[WARPS];
  const int expert = blockIdx.x, experts = gridDim.x - 1, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int share = (total + WARPS - 1) / WARPS, begin = warp * share, end = min(begin + share, total);
  auto expert_of = [&](int i) { return int(min((unsigned long long)choices[i], (unsigned long long)experts)); };
  release_next_kernel();
  for (int e = threadIdx.x; e <= experts; e += WARPS * 32) counts[e] = 0;
  __syncthreads();
  wait_for_previous_kernel();

  int own = 0;
#pragma unroll 4
  for (int i = begin + lane; i < end; i += 32) {
    const int chosen = expert_of(i);
    atomicAdd(counts + chosen, 1);
    own += chosen == expert;
  }
  __syncthreads();
  int first_row = 0, first_batch = 0;
  for (int e = threadIdx.x; e < expert; e += WARPS * 32)
    first_row += counts[e], first_batch += (counts[e] + batch_size - 1) / batch_size;
  auto sum = [](int value) { return __reduce_add_sync(~0u, value); };
  first_row = sum(first_row), first_batch = sum(first_batch), own = sum(own);
  if (lane == 0) rows_before[warp] = first_row, batches_before[warp] = first_batch, own_rows[warp] = own;
  __syncthreads();
  first_row = sum(lane < WARPS ? rows_before[lane] : 0), first_batch = sum(lane < WARPS ? batches_before[lane] : 0);

  if (blockIdx.y == 0) {  // the last block leaves the remaining batches empty
    const int size = expert < experts ? counts[expert] : 0;
    const int own_batches = expert < experts ? (size + batch_size - 1) / batch_size : batch_count - first_batch;
    for (int b = threadIdx.x; b < own_batches; b += WARPS * 32) {
      const int first = first_row + min(b * batch_size, size);
      batches[first_batch + b] = {expert, first, min(first + batch_size, first_row + size), first};
    }
  }

  int row = first_row + sum(lane < warp ? own_rows[lane] : 0);
  for (int i = begin, last = row + own; row < last; i += 32)
    for (u32 found = __ballot_sync(~0u, i + lane < end && expert_of(i + lane) == expert); found; row++) {
      const int choice = i + __ffs(found) - 1;
      found &= found - 1;
      if (row % gridDim.y != blockIdx.y) continue;
      if (lane == 0) places[choice] = row, row_experts[row] = expert;
      copy_row(rows + size_t(row) * count, x + size_t(choice / top_k) * count, count);
    }
}

// y[token] is the weighted sum of its rows, in float32 and in the order of its choices. A thread takes eight columns.
template <class T, class Weight, int TOP_K, int THREADS>
__global__ void __launch_bounds__(THREADS)
    combine(const uint4* rows, const long long* choices, const int* places, const typename Weight::Stored* weights,
            uint4* y, int count, int experts) {
  release_next_kernel();
  wait_for_previous_kernel();
  const int i = blockIdx.y * THREADS + threadIdx.x;
  if (i >= count) return;
  float sums[8] = {};
#pragma unroll
  for (int k = 0; k < TOP_K; k++) {
    const int choice = blockIdx.x * TOP_K + k;
    const bool chosen = (unsigned long long)choices[choice] < experts;
    const float weight = Weight::read(weights[choice]);
    float values[8];
    unpack_eight<T>(values, rows[size_t(places ? places[choice] : choice) * count + i]);
#pragma unroll
    for (int j = 0; j < 8; j++) sums[j] += chosen ? weight * values[j] : 0;
  }
  y[size_t(blockIdx.x) * count + i] = pack_eight<T>(sums);
}
