// The Viterbi search for MUL1 trellis codes. viterbi.py describes the method, and its twin gives the same states.
//
// A block takes a tile at a time, and keeps each node's cost in shared memory. State h << (16 - BITS) | n leads to
// node n from node state >> BITS, whose top bits are h. Errors are multiples of 2^(BITS / 2), so their squares leave a
// cost's low bits free. Those hold the node's h, and a minimum then also says where it came from. So a trial takes four
// instructions: the code book's product, its byte sum less the target, the square, and the minimum.
#include "common.cuh"

constexpr u32 UNREACHED = 3u << 30;  // a square is below 2^30

// `targets` and `states` are [tiles, POSITIONS]. `trail` has WORDS words for each block, position and thread.
template <int BITS, int THREADS, int WORDS, int POSITIONS>
__global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    viterbi(const int* targets, int* states, u32* trail, int tiles) {
  constexpr int NODES = 1 << 16 - BITS, WAYS = 1 << BITS, OWN = NODES / THREADS, RUN = OWN < 4 ? OWN : 4;
  constexpr int IN_WORD = OWN / WORDS;
  constexpr u32 FACTOR = 0x83dcd12d, UNITS = 0x02020202 << (BITS + 1) / 2;
  static_assert(IN_WORD * BITS <= 32 && THREADS >= POSITIONS);
  struct alignas(4 * RUN) Run {
    u32 of[RUN];
  };
  extern __shared__ __align__(16) u32 costs[];
  __shared__ int negated[POSITIONS];
  __shared__ unsigned long long cheapest;
  __shared__ u32 seam;
  trail += size_t(blockIdx.x) * POSITIONS * WORDS * THREADS;

  // A thread's nodes lie in runs, which it stores as vectors.
  const u32 first = threadIdx.x * RUN;
  auto offset = [](int i) { return u32(i / RUN * RUN * THREADS + i % RUN); };
  auto store = [&](const u32 (&own)[OWN]) {
#pragma unroll
    for (int i = 0; i < OWN; i += RUN) {
      Run run;
#pragma unroll
      for (int e = 0; e < RUN; e++) run.of[e] = own[i + e] & -WAYS | first + offset(i + e) >> 16 - 2 * BITS;
      *(Run*)(costs + first + offset(i)) = run;
    }
    __syncthreads();
  };

  auto advance = [&](int position) {
    const int start = negated[position];
    u32 best[OWN];
#pragma unroll
    for (int i = 0; i < OWN; i++) best[i] = UNREACHED;
    u32 product = first * FACTOR;
    asm volatile("" : "+r"(product));  // or the compiler would keep every state's product, and spill them
#pragma unroll
    for (int h = 0; h < WAYS; h++)
#pragma unroll
      for (int i = 0; i < OWN; i++) {
        const u32 state = h * NODES + offset(i);
        int error;
        asm("dp4a.u32.u32 %0,%1,%2,%3;" : "=r"(error) : "r"(product + state * FACTOR), "r"(UNITS), "r"(start));
        best[i] = min(best[i], error * error + costs[(first >> BITS) + (state >> BITS)]);
      }
#pragma unroll
    for (int w = 0; w < WORDS; w++) {
      u32 word = 0;
#pragma unroll
      for (int i = 0; i < IN_WORD; i++) word = __funnelshift_r(word, best[w * IN_WORD + i], BITS);
      trail[(position * WORDS + w) * THREADS + threadIdx.x] = word;
    }
    __syncthreads();
    store(best);
  };

  auto state_into = [&](u32 node, int position) {
    const u32 i = node / (RUN * THREADS) * RUN + node % RUN;
    const u32 word = trail[(position * WORDS + i / IN_WORD) * THREADS + node / RUN % THREADS];
    return (word >> 32 - (IN_WORD - i % IN_WORD) * BITS) % WAYS * NODES + node;
  };

  wait_for_previous_kernel();
  for (size_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    if (threadIdx.x < POSITIONS) negated[threadIdx.x] = -targets[tile * POSITIONS + threadIdx.x];
    if (threadIdx.x == 0) cheapest = ~0ull;
#pragma unroll 1
    for (int closed = 0; closed < 2; closed++) {
      u32 own[OWN];
#pragma unroll
      for (int i = 0; i < OWN; i++) own[i] = closed && first + offset(i) != seam ? UNREACHED : 0;
      store(own);
      const int end = closed ? POSITIONS : POSITIONS / 2;
#pragma unroll 1
      for (int p = end - POSITIONS; p < end; p++) advance(p & POSITIONS - 1);
      if (!closed) {
        unsigned long long least = ~0ull;
        for (u32 node = threadIdx.x; node < NODES; node += THREADS) least = min(least, costs[node] * 65536ull + node);
        atomicMin(&cheapest, least);
        __syncthreads();
      }
      if (threadIdx.x == 0) {
        u32 node = closed ? seam : cheapest % 65536;
        for (int p = end - 1; p >= 0; p--) {
          const u32 state = state_into(node, p);
          if (closed) states[tile * POSITIONS + p] = state;
          node = state >> BITS;
        }
        seam = node;
      }
      __syncthreads();
    }
  }
}
