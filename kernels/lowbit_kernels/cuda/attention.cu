// Attention over a static cache. attention.py describes the tensors.
//
// A head has DIM values, and is stored padded with zeros to whole 16-byte vectors.
#include "vectors.cuh"

struct Heads {
  const u16* qkv;                  // [batch, tokens, heads + 2 kv_heads, DIM]
  const u16 *cos, *sin;            // [batch, tokens, DIM]
  const u16 *q_gain, *k_gain;      // [DIM], or null
  const long long *slot, *starts;  // the first new token's place, and each sequence's first used one
  u16 *queries, *keys, *values;    // [batch, heads, tokens, padded] and [batch, kv_heads, capacity, padded]
  float* partial;                  // [batch, heads, splits, padded + 2]
  u32* finished;                   // [batch, heads], zero between launches
  u16* out;                        // [batch, heads, DIM]
  int tokens, heads, kv_heads, capacity, window;
  float eps, offset, scale;

  // 0 for a query, 1 for a key and 2 for a value.
  __device__ int kind(int head) const { return (head >= heads) + (head >= heads + kv_heads); }
};

// A warp writes one head of one row of qkv, padded. Queries and keys are normalised and rotated.
template <class T, int DIM>
__device__ void rotate(const Heads& op, size_t row, int head, u16* to) {
  constexpr int HALF = DIM / 2, PADDED = (DIM + 7) / 8 * 8, EACH = (PADDED / 2 + 31) / 32;
  const int lane = threadIdx.x % 32, kind = op.kind(head);
  const u16* from = op.qkv + (row * (op.heads + 2 * op.kv_heads) + head) * DIM;
  const u16* gain = kind == 0 ? op.q_gain : kind == 1 ? op.k_gain : nullptr;
  float low[EACH], high[EACH], cos[EACH], sin[EACH], squares = 0;
  u16 gains[EACH][2];
#pragma unroll
  for (int e = 0; e < EACH; e++) {
    int i = min(lane + 32 * e, HALF - 1);
    low[e] = T::read(from[i]), high[e] = T::read(from[i + HALF]);
    cos[e] = T::read(op.cos[row * DIM + i]), sin[e] = T::read(op.sin[row * DIM + i]);
    gains[e][0] = gain ? gain[i] : 0, gains[e][1] = gain ? gain[i + HALF] : 0;
    if (lane + 32 * e < HALF) squares += low[e] * low[e] + high[e] * high[e];
  }
  float factor = gain ? rsqrtf(sum_lanes<32>(squares) / DIM + op.eps) : 1;
#pragma unroll
  for (int e = 0; e < EACH; e++) {
    int i = lane + 32 * e;
    if (i >= HALF) continue;
    float a = low[e], b = high[e];
    if (gain) {
      a = apply_gain<T>(a * factor, T::read(gains[e][0]), op.offset);
      b = apply_gain<T>(b * factor, T::read(gains[e][1]), op.offset);
    }
    to[i] = T::write(kind == 2 ? a : a * cos[e] - b * sin[e]);
    to[i + HALF] = T::write(kind == 2 ? b : b * cos[e] + a * sin[e]);
  }
  if (lane < PADDED - DIM) to[DIM + lane] = 0;
}

// Writes a prompt's queries, and appends its keys and values to the cache. A warp takes one head.
template <class T, int DIM, int WARPS>
__global__ void __launch_bounds__(WARPS * 32) rotate_and_store(const Heads op) {
  constexpr int PADDED = (DIM + 7) / 8 * 8;
  release_next_kernel();
  wait_for_previous_kernel();
  const int head = blockIdx.y * WARPS + threadIdx.x / 32, kind = op.kind(head);
  const size_t row = blockIdx.x, batch = row / op.tokens, token = row % op.tokens;
  if (head >= op.heads + 2 * op.kv_heads) return;
  size_t kv_head = batch * op.kv_heads + (head - op.heads) % op.kv_heads;
  u16* to = kind == 0 ? op.queries + ((batch * op.heads + head) * op.tokens + token) * PADDED
                      : (kind == 1 ? op.keys : op.values) + (kv_head * op.capacity + *op.slot + token) * PADDED;
  rotate<T, DIM>(op, row, head, to);
}

constexpr int LARGEST_CLUSTER = 8;

// The same place in the shared memory of the cluster's first block.
__device__ inline float* in_first_block(float* address) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0,%0,0;" : "+l"(address));
#endif
  return address;
}

// The earlier tokens that a block attends to: its share of those that are neither padding nor past the window.
struct Slots {
  int first, end, slot;

  __device__ bool operator==(const Slots& other) const { return first == other.first && end == other.end; }
  __device__ Slots(const Heads& op, int newest, int start) {
    slot = min(newest, op.capacity - 1), start = max(start, max(slot + 1 - op.window, 0));
    const int share = (max(slot - start, 0) + gridDim.x - 1) / gridDim.x;
    first = start + blockIdx.x * share, end = min(first + share, slot);
  }
};

// One new token is rotated and stored, and attends to itself and the cache. A block takes one head of one
// sequence, or a share of its slots when there are too few heads to fill the GPU. LANES lanes take a slot.
// CLUSTER: the blocks of a head are one cluster, and merge in shared memory, which takes a fraction of the time.
template <class T, int DIM, int THREADS, int RESIDENT, bool CLUSTER>
__global__ void __launch_bounds__(THREADS, RESIDENT) attend(const Heads op) {
  constexpr int VECTORS = (DIM + 7) / 8, PADDED = VECTORS * 8, LANES = VECTORS <= 8 ? 8 : VECTORS <= 16 ? 16 : 32;
  constexpr int GROUPS = THREADS / LANES, IN_FLIGHT = 4;
  constexpr float NOTHING = -1e30f;  // finite, so that differences of it are too
  release_next_kernel();
  const int lane = threadIdx.x % LANES, group = threadIdx.x / LANES, vector = min(lane, VECTORS - 1);
  const int head = blockIdx.y, sequence = blockIdx.z, sharing = op.heads / op.kv_heads;
  const size_t row = sequence * op.heads + head, cache = size_t(sequence * op.kv_heads + head / sharing) * op.capacity * VECTORS;
  uint4 *keys = (uint4*)op.keys + cache, *values = (uint4*)op.values + cache;
  const bool leads = head % sharing == 0;  // among the heads that share these keys and values
  uint4 k[IN_FLIGHT], v[IN_FLIGHT];
  auto load = [&](int base, int end) {
    if (base >= end) return;
#pragma unroll
    for (int u = 0; u < IN_FLIGHT; u++) {
      const size_t i = size_t(min(base + u * GROUPS + group, end - 1)) * VECTORS + vector;
      k[u] = stream(keys + i), v[u] = stream(values + i);
    }
  };
  // The slot advances only after the cache is written. So if it reads the same before the wait, these loads are right.
  const Slots early(op, __ldcg(op.slot), __ldcg(op.starts + sequence));
  if (const int next = early.first + GROUPS * IN_FLIGHT; gridDim.x > 1 && leads && threadIdx.x == 0) {
    const u32 bytes = min(max(early.end - next, 0) * PADDED * 2, 64 << 10);
    prefetch(keys + next * VECTORS, bytes), prefetch(values + next * VECTORS, bytes);
  }
  load(early.first, early.end);
  if constexpr (CLUSTER) asm volatile("barrier.cluster.arrive.relaxed;");  // all have started
  wait_for_previous_kernel();

  const int slot = __ldcg(op.slot), start = __ldcg(op.starts + sequence);
  __shared__ uint4 newest[3][VECTORS];  // the query, the key and the value
  if (const int kind = threadIdx.x / 32; kind < 3)
    rotate<T, DIM>(op, sequence, kind ? op.heads + (kind - 1) * op.kv_heads + head / sharing : head, (u16*)newest[kind]);
  const Slots slots(op, slot, start);
  if (!(slots == early)) load(slots.first, slots.end);
  __syncthreads();

  float query[8], sum[8] = {}, largest = NOTHING, total = 0;
  unpack_eight<T>(query, lane < VECTORS ? newest[0][lane] : uint4{});
  auto score_of = [&](uint4 packed) {
    float key[8], score = 0;
    unpack_eight<T>(key, packed);
#pragma unroll
    for (int j = 0; j < 8; j++) score += query[j] * key[j];
    return sum_lanes<LANES>(score) * op.scale;
  };
  if (blockIdx.x == 0) {
    const float score = score_of(newest[1][vector]);
    if (group == 0) {
      largest = score, total = 1;
      unpack_eight<T>(sum, newest[2][vector]);
      const size_t i = size_t(slots.slot) * VECTORS + lane;
      if (leads && lane < VECTORS) keys[i] = newest[1][lane], values[i] = newest[2][lane];
    }
  }
  for (int base = slots.first; base < slots.end; base += GROUPS * IN_FLIGHT) {
    float scores[IN_FLIGHT], top = largest;
    uint4 held[IN_FLIGHT];
#pragma unroll
    for (int u = 0; u < IN_FLIGHT; u++) {
      const float score = score_of(k[u]);
      scores[u] = base + u * GROUPS + group < slots.end ? score : 2 * NOTHING;
      top = fmaxf(top, scores[u]), held[u] = v[u];
    }
    load(base + GROUPS * IN_FLIGHT, slots.end);
    const float fade = __expf(largest - top);
    largest = top, total *= fade;
#pragma unroll
    for (int j = 0; j < 8; j++) sum[j] *= fade;
#pragma unroll
    for (int u = 0; u < IN_FLIGHT; u++) {
      float value[8];
      const float weight = __expf(scores[u] - top);
      unpack_eight<T>(value, held[u]);
      total += weight;
#pragma unroll
      for (int j = 0; j < 8; j++) sum[j] += weight * value[j];
    }
  }

  // A part is a weighted sum of values, followed by its largest score and the sum of its weights.
  __shared__ float parts[GROUPS][PADDED + 2];
  if (lane < VECTORS)
#pragma unroll
    for (int j = 0; j < 8; j++) parts[group][lane * 8 + j] = sum[j];
  if (lane == 0) parts[group][PADDED] = largest, parts[group][PADDED + 1] = total;
  __syncthreads();
  const int d = threadIdx.x;
  float result;
  auto merge = [&](const float* part, int count) {
    largest = NOTHING, total = result = 0;
#pragma unroll 8
    for (int p = 0; p < count; p++) largest = fmaxf(largest, part[p * (PADDED + 2) + PADDED]);
#pragma unroll 8
    for (int p = 0; p < count; p++, part += PADDED + 2) {
      float fade = __expf(part[PADDED] - largest);
      total += fade * part[PADDED + 1], result += fade * part[d];
    }
  };
  if (d < DIM) merge(parts[0], GROUPS);

  if constexpr (CLUSTER) {  // the first block merges them all
    __shared__ float all[LARGEST_CLUSTER][PADDED + 2];
    asm volatile("barrier.cluster.wait;");
    float* own = in_first_block(all[blockIdx.x]);
    if (d < DIM) own[d] = result;
    if (d == 0) own[PADDED] = largest, own[PADDED + 1] = total;
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    if (blockIdx.x > 0) return;
    if (d < DIM) merge(all[0], gridDim.x);
  } else if (gridDim.x > 1) {  // the last block to finish merges them all, in a fixed order
    float* all = op.partial + row * gridDim.x * (PADDED + 2);
    float* own = all + blockIdx.x * (PADDED + 2);
    if (d < DIM) own[d] = result;
    if (d == 0) own[PADDED] = largest, own[PADDED + 1] = total;
    __threadfence();
    __syncthreads();
    if (!__syncthreads_or(d == 0 && atomicInc(op.finished + row, gridDim.x - 1) == gridDim.x - 1)) return;
    __threadfence();
    if (d < DIM) merge(all, gridDim.x);
  }
  if (d < DIM) op.out[row * DIM + d] = T::write(result / total);
}
