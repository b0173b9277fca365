// The two ways in which data reaches a block of the persistent kernel: weights and cached tokens through a ring in
// shared memory, and other blocks' results through rows in global memory that are polled.
#pragma once
#include "hopper.cuh"

constexpr int PIECE_BYTES = 13 << 10, TEAMS = 4, TEAM_WARPS = 4, CONSUMERS = TEAMS * TEAM_WARPS * 32;

// One warp fills the slots in turn, and a team of warps takes each piece. Both sides count the pieces for themselves.
// Only IN_FLIGHT pieces are on their way at once. More would stand in the memory's queues, and hold up the polled rows.
template <int SLOTS, int IN_FLIGHT>
struct Ring {
  static_assert(SLOTS > 0 && SLOTS % TEAMS == 0, "a team keeps its slots, so that it cannot wait a whole lap ahead");
  alignas(128) u8 slots[SLOTS][PIECE_BYTES];
  Barrier filled[SLOTS], emptied[SLOTS];

  __device__ void init() {
    if (threadIdx.x < SLOTS) filled[threadIdx.x].init(1), emptied[threadIdx.x].init(TEAM_WARPS * 32);
  }

  // Waits until the piece's slot is free. Copies of that many bytes must follow.
  __device__ void claim(u32 piece, int bytes) {
    emptied[piece % SLOTS].wait(piece / SLOTS % 2 ^ 1);
    if (piece >= IN_FLIGHT) filled[(piece - IN_FLIGHT) % SLOTS].wait((piece - IN_FLIGHT) / SLOTS % 2);
    __syncwarp();
    if (threadIdx.x % 32 == 0) filled[piece % SLOTS].arrive_expecting(bytes);
  }

  __device__ void copy(u32 piece, int offset, const void* from, int bytes) {
    if (threadIdx.x % 32 == 0) stream_bytes(slots[piece % SLOTS] + offset, from, bytes, filled[piece % SLOTS]);
  }

  // Calls `use(i, bytes)` for this team's share of the next `count` pieces.
  template <class Use>
  __device__ void take(u32& next, int count, Use use) {
#pragma unroll 1
    for (int i = (threadIdx.x / (TEAM_WARPS * 32) - next) % TEAMS; i < count; i += TEAMS) {
      const u32 slot = (next + i) % SLOTS;
      filled[slot].wait((next + i) / SLOTS % 2);
      use(i, slots[slot]);
      __syncwarp();
      emptied[slot].arrive();  // from every lane, or racecheck would not see that each has finished reading
    }
    next += count;
  }
};

// A polled row starts as all ones, which is a NaN that no instruction gives, and each entry is written once. So an
// entry is its own flag, and neither side needs a fence.
template <class Word>
__device__ bool is_missing(Word word) {
  return word == Word(~0u);
}

__device__ inline bool is_missing(uint4 v) {
  const u32 pair = __vmaxu2(__vmaxu2(v.x, v.y), __vmaxu2(v.z, v.w));
  return is_missing(u16(pair)) || is_missing(u16(pair >> 16));
}

template <class Word>
__device__ Word read_anew(const Word* address) {
  return *static_cast<const volatile Word*>(address);
}

__device__ inline uint4 read_anew(const uint4* address) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3},[%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

// THREADS adjacent threads read `count` entries between them, and get zeros past those.
template <int THREADS, class Word, int EACH>
__device__ void poll(Word (&own)[EACH], const Word* row, int count, bool waits = true) {
  const int first = threadIdx.x % THREADS;
#pragma unroll
  for (int e = 0; e < EACH; e++) own[e] = first + e * THREADS < count ? read_anew(row + first + e * THREADS) : Word{};
  while (waits) {
    bool missing[EACH];
    waits = false;
#pragma unroll
    for (int e = 0; e < EACH; e++) waits |= missing[e] = is_missing(own[e]);
#pragma unroll
    for (int e = 0; e < EACH; e++)
      if (missing[e]) own[e] = read_anew(row + first + e * THREADS);
  }
  __syncwarp();
}

template <int THREADS, int COUNT, class Word>
__device__ void poll_into(Word* to, const Word* row) {
  Word own[(COUNT + THREADS - 1) / THREADS];
  poll<THREADS>(own, row, COUNT);
#pragma unroll
  for (int e = 0; e * THREADS < COUNT; e++)
    if (const int i = threadIdx.x % THREADS + e * THREADS; i < COUNT) to[i] = own[e];
}
