// Attention over a static cache. attention.py describes the tensors.
#include "rotary.cuh"
#include "softmax.cuh"

struct Heads {
  const u16* qkv;                  // [batch, tokens, heads + 2 kv_heads, DIM]
  const u16 *cos, *sin;            // [batch, tokens, DIM]
  const u16 *q_gain, *k_gain;      // [DIM], or null
  const long long *slot, *starts;  // the first new token's place, and each sequence's first used one
  u16 *queries, *cache;            // [batch, heads, tokens, padded] and [batch, kv_heads, capacity, 2, padded]
  float* partial;                  // [batch, heads, splits, padded + 2]
  u32* finished;                   // [batch, heads], zero between launches
  u16* out;                        // [batch, heads, DIM]
  int tokens, heads, kv_heads, capacity, window;
  float eps, offset, scale;

  // 0 for a query, 1 for a key and 2 for a value.
  __device__ int kind(int head) const { return (head >= heads) + (head >= heads + kv_heads); }
};

// A warp writes one head of one row of qkv.
template <class T, int DIM>
__device__ void rotate_head(const Heads& op, size_t row, int head, u16* to) {
  const int kind = op.kind(head);
  const u16* from = op.qkv + (row * (op.heads + 2 * op.kv_heads) + head) * DIM;
  const u16* gain = kind == 0 ? op.q_gain : kind == 1 ? op.k_gain : nullptr;
  rotate<T, DIM>(from, kind == 2, gain, {op.cos + row * DIM, op.sin + row * DIM, op.eps, op.offset}, to);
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
                      : op.cache + ((kv_head * op.capacity + *op.slot + token) * 2 + kind - 1) * PADDED;
  rotate_head<T, DIM>(op, row, head, to);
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
  using Head = Attending<T, DIM>;
  constexpr int VECTORS = Head::VECTORS, PART = Head::PART, GROUPS = THREADS / Head::LANES, IN_FLIGHT = 4;
  release_next_kernel();
  const int lane = Head::lane(), group = threadIdx.x / Head::LANES, vector = Head::vector();
  const int head = blockIdx.y, sequence = blockIdx.z, sharing = op.heads / op.kv_heads;
  const size_t row = sequence * op.heads + head;
  uint4* cache = (uint4*)op.cache + size_t(sequence * op.kv_heads + head / sharing) * op.capacity * 2 * VECTORS;
  const bool leads = head % sharing == 0;  // among the heads that share these keys and values
  uint4 k[IN_FLIGHT], v[IN_FLIGHT];
  auto load = [&](int base, int end) {
    if (base >= end) return;
#pragma unroll
    for (int u = 0; u < IN_FLIGHT; u++) {
      const uint4* key = cache + size_t(min(base + u * GROUPS + group, end - 1)) * 2 * VECTORS + vector;
      k[u] = stream(key), v[u] = stream(key + VECTORS);
    }
  };
  // The slot advances only after the cache is written. So if it reads the same before the wait, these loads are right.
  const Slots early(op, __ldcg(op.slot), __ldcg(op.starts + sequence));
  if (const int next = early.first + GROUPS * IN_FLIGHT; gridDim.x > 1 && leads && threadIdx.x == 0)
    prefetch(cache + next * 2 * VECTORS, min(max(early.end - next, 0) * VECTORS * 32, 128 << 10));
  load(early.first, early.end);
  if constexpr (CLUSTER) asm volatile("barrier.cluster.arrive.relaxed;");  // all have started
  wait_for_previous_kernel();

  const int slot = __ldcg(op.slot), start = __ldcg(op.starts + sequence);
  __shared__ uint4 newest[3][VECTORS];  // the query, the key and the value
  if (const int kind = threadIdx.x / 32; kind < 3) {
    const int from = kind ? op.heads + (kind - 1) * op.kv_heads + head / sharing : head;
    rotate_head<T, DIM>(op, sequence, from, (u16*)newest[kind]);
  }
  const Slots slots(op, slot, start);
  if (!(slots == early)) load(slots.first, slots.end);
  __syncthreads();

  Head own(newest[0], op.scale);
  if (blockIdx.x == 0) {
    const float score = own.score(newest[1][vector]);
    if (group == 0) {
      own.begin_with(score, newest[2][vector]);
      uint4* key = cache + size_t(slots.slot) * 2 * VECTORS + lane;
      if (leads && lane < VECTORS) key[0] = newest[1][lane], key[VECTORS] = newest[2][lane];
    }
  }
  for (int base = slots.first; base < slots.end; base += GROUPS * IN_FLIGHT) {
    float scores[IN_FLIGHT];
    uint4 held[IN_FLIGHT];
#pragma unroll
    for (int u = 0; u < IN_FLIGHT; u++)
      scores[u] = own.score(k[u], base + u * GROUPS + group < slots.end), held[u] = v[u];
    load(base + GROUPS * IN_FLIGHT, slots.end);
    own.add(scores, held);
  }

  __shared__ float parts[GROUPS][PART];
  own.write(parts[group]);
  __syncthreads();
  const bool writes = threadIdx.x < DIM;
  Merged<Head::PADDED> merged;
  if (writes) merged.merge(parts[0], GROUPS);

  if constexpr (CLUSTER) {  // the first block merges them all
    __shared__ float all[LARGEST_CLUSTER][PART];
    asm volatile("barrier.cluster.wait;");
    if (writes) merged.write(in_first_block(all[blockIdx.x]));
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    if (blockIdx.x > 0) return;
    if (writes) merged.merge(all[0], gridDim.x);
  } else if (gridDim.x > 1) {  // the last block to finish merges them all, in a fixed order
    float* all = op.partial + row * gridDim.x * PART;
    if (writes) merged.write(all + blockIdx.x * PART);
    __threadfence();
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(op.finished + row, gridDim.x - 1) == gridDim.x - 1)) return;
    __threadfence();
    if (writes) merged.merge(all, gridDim.x);
  }
  if (writes) op.out[row * DIM + threadIdx.x] = T::write(merged.sum / merged.total);
}
