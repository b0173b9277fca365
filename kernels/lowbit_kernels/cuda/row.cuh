// y = x W^T + bias on Hopper for one row x, with the steps before and after it: a step of decoding at batch 1.
//
// There a kernel's start and end cost as much as its weights do. So each multiprocessor has one block, which takes
// half of its shared memory and registers, and the next product's block fills the other half with weights while this
// one works. Each block normalises x for itself. It owns a run of whole tiles, and each warp a run of their units
// (one step of one tile), which it copies through a ring of its own: the warps meet only before and after.
#pragma once
#include "hopper.cuh"
#include "pointwise.cuh"
#include "product.cuh"

// One unit in shared memory, as a Codec's `load` takes it.
struct SharedUnit {
  const uint4* codes;
  const void *scales, *extra;

  static __device__ int steps() { return 1; }
  template <class Vector>
  static __device__ Vector read(const Vector* weights) { return *weights; }
};

// UNITS adjacent units of a matrix that is STEPS steps wide. Units may share their scales.
template <class Codec, int STEPS, int UNITS>
struct alignas(16) Piece {
  static constexpr int SCALES = UNITS * Codec::CODE_BYTES, EXTRA = SCALES + UNITS * Codec::SCALE_BYTES;
  u8 bytes[EXTRA + UNITS * Codec::EXTRA_BYTES];

  static __device__ u32 side_entry(u32 unit) {
    const u32 in_tile = Codec::side_entry(STEPS - 1) + 1;
    return in_tile == STEPS ? unit : unit / STEPS * in_tile + Codec::side_entry(unit % STEPS);
  }

  __device__ void copy(const Operands& op, u32 first, u32 count, Barrier& full) {
    const u32 entry = side_entry(first), entries = side_entry(first + count - 1) + 1 - entry;
    auto start = [&](int to, const void* from, size_t index, u32 number, u32 size) {
      if (size) copy_bytes(bytes + to, static_cast<const u8*>(from) + index * size, number * size, full);
    };
    full.arrive_expecting(count * Codec::CODE_BYTES + entries * (Codec::SCALE_BYTES + Codec::EXTRA_BYTES));
    start(0, op.codes, first, count, Codec::CODE_BYTES);
    start(SCALES, op.scales, entry, entries, Codec::SCALE_BYTES);
    start(EXTRA, op.extra, entry, entries, Codec::EXTRA_BYTES);
  }

  __device__ SharedUnit unit(u32 first, int i) const {
    const u32 entry = side_entry(first + i) - side_entry(first);
    return {(const uint4*)(bytes + i * Codec::CODE_BYTES), bytes + SCALES + entry * Codec::SCALE_BYTES,
            bytes + EXTRA + entry * Codec::EXTRA_BYTES};
  }
};

// A warp's ring holds DEPTH pieces. With a GATE, W is a gate and then what it gates: a block takes the same tiles of
// both halves, each with half of its warps, and y is half as wide. A block has at most two tiles for each warp.
template <class Codec, class T, int WARPS, int STEPS, int UNITS, int DEPTH, bool BRANCH_NORM, bool RESIDUAL, bool NORM,
          Activation GATE, bool LATE, int AHEAD>
__global__ void __launch_bounds__(WARPS * 32, 2) row_product(const Operands op, const Rows input) {
  using Input = typename Codec::Input;
  using Sum = typename Codec::Sum;
  constexpr int THREADS = WARPS * 32, INPUT_BYTES = sizeof(typename Input::Stored), VECTORS = STEPS * STEP_COLUMNS / 8;
  constexpr int HALVES = GATE == Activation::none ? 1 : 2, TEAM = WARPS / HALVES;
  __shared__ Barrier full[WARPS][DEPTH];
  __shared__ Sum partial[HALVES][3 * TEAM][TILE_ROWS];  // by tile + warp, which no two of their pairs share
  extern __shared__ uint4 row[];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, half = warp / TEAM;
  auto* ring = (Piece<Codec, STEPS, UNITS>*)(row + VECTORS * INPUT_BYTES / 2) + warp * DEPTH;
  if (!LATE) release_next_kernel();

  const u32 in_half = op.tiles() / HALVES, first_tile = blockIdx.x * in_half / gridDim.x;
  const u32 tiles = (blockIdx.x + 1) * in_half / gridDim.x - first_tile, share = (tiles * STEPS + TEAM - 1) / TEAM;
  const u32 origin = (half * in_half + first_tile) * STEPS, skipped = warp % TEAM * share;
  const u32 begin = origin + skipped, end = origin + min(skipped + share, tiles * STEPS);
  auto fill = [&](int place, u32 first) {
    if (lane == 0 && first < end) ring[place].copy(op, first, min(end - first, UNITS), full[warp][place]);
  };
  if (lane < DEPTH) full[warp][lane].init(1);
  __syncwarp();
#pragma unroll
  for (int place = 0; place < DEPTH; place++) fill(place, begin + place * UNITS);
  if (const u32 next = begin + DEPTH * UNITS; AHEAD && lane == 0 && next < end)
    prefetch(op.codes + size_t(next) * (Codec::CODE_BYTES / 16), min((end - next) * Codec::CODE_BYTES, AHEAD));
  // The output that this thread writes. With a gate, a warp's two halves hold those of W's two halves.
  const u32 own_half = threadIdx.x / TILE_ROWS % HALVES, own_tile = threadIdx.x / TILE_ROWS / HALVES;
  const int column = (first_tile + min(own_tile, tiles - 1)) * TILE_ROWS + lane % TILE_ROWS;
  auto factors = Factors<Codec, T>::fetch(op, 0, own_half * in_half * TILE_ROWS + column, 0, false);
  if (const int i = input.count * INPUT_BYTES / 2 + threadIdx.x; i < VECTORS * INPUT_BYTES / 2) row[i] = {0, 0, 0, 0};
  factors.x_scale =
      prepare_row<T, Input, THREADS, (VECTORS + THREADS - 1) / THREADS, Activation::none, BRANCH_NORM, RESIDUAL, NORM>(
          input, 0, row, blockIdx.x == 0);
  if (LATE) release_next_kernel();
  __syncthreads();

  Activations<1, 2 * INPUT_BYTES, false, false> x;
  x.rows[0] = row;
  Sum sums[1][1][4] = {};
  Sum* out = partial[half][skipped / STEPS + warp % TEAM] + lane / 4;
  u32 step = skipped % STEPS;
  auto end_tile = [&] {
    if (lane % 4 == 0) out[0] = sums[0][0][0], out[8] = sums[0][0][2];
    sums[0][0][0] = sums[0][0][2] = 0, out += TILE_ROWS, step = 0;
  };
#pragma unroll 1
  for (u32 first = begin, count = 0; first < end; first += UNITS, count++) {
    const int place = count % DEPTH;
    auto add = [&](int i, int to_step) {
      const typename Codec::Tile weights[1] = {Codec::load(ring[place].unit(first, i), 0, 0)};
      x.begin(to_step);
      Codec::multiply(sums, weights, x);
    };
    full[warp][place].wait(count / DEPTH % 2);
    if (first + UNITS <= end && step + UNITS <= STEPS) {  // without branches, the units' instructions overlap
#pragma unroll
      for (int i = 0; i < UNITS; i++) add(i, step + i);
      if ((step += UNITS) == STEPS) end_tile();
    } else {
#pragma unroll 1
      for (int i = 0; i < min(end - first, UNITS); i++) {
        add(i, step);
        if (++step == STEPS) end_tile();
      }
    }
    __syncwarp();
    fill(place, first + DEPTH * UNITS);
  }
  if (begin < end && step) end_tile();
  __syncthreads();

  Sum sum = 0;
  if (own_tile < tiles) {
    const u32 first_warp = own_tile * STEPS / share, last_warp = (own_tile * STEPS + STEPS - 1) / share;
    for (u32 w = first_warp; w <= last_warp; w++) sum += partial[own_half][own_tile + w][lane % TILE_ROWS];
  }
  u16 value = factors.apply(sum, factors);
  if constexpr (HALVES == 2) {
    const float up = __shfl_xor_sync(~0u, T::read(value), TILE_ROWS);
    value = T::write(up * rounded<T>(activate<GATE>(T::read(value))));
  }
  if (own_tile < tiles && own_half == 0 && column < op.N) static_cast<u16*>(op.y)[column] = value;
}
