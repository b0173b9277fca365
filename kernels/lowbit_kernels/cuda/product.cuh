// y = x W^T + bias, for packed weights W [N, K] and a small batch x [M, K].
//
// At small batches the time goes to reading W, so each byte of it travels once, from global memory
// straight to the registers that a tensor core reads. W is the 16-row operand and x the 8-row one,
// so that a small batch wastes little. A block owns TILES x 16 output features and its warps split K:
// there are no atomics and no second pass, and every run adds in the same order.
//
// A Codec says how weights are stored and multiplied, one tile (16 rows x 128 columns) at a time:
//   Input, Sum   the activations' type, and the tensor core's accumulator
//   CODE_BYTES   of `codes` for each tile, stored as [N/16][K/128][CODE_BYTES], in rounds of 16 bytes a lane
//   Tile, load   a lane's share of a tile
//   multiply     adds one step of TILES tiles to the sums
//   ROUNDED      whether x is 8-bit, with a scale for each row
//   output_scale what an output's sum is multiplied by
//   UNIT         what a weight of 1 unpacks to: whichever power of two costs the fewest instructions
// With EXPERTS, W is a stack of matrices [N, K], and each block looks up which of them its rows meet.
// Throughout, lane = 4 g + t. The tensor core gives a lane rows g and g + 8 of W, and row g of x.
#pragma once
#include "common.cuh"
#include "rounding.cuh"
#include "routes.cuh"

struct Operands {
  const uint4* codes;
  const void* scales;
  const void* extra;  // zero points, offsets, or the positions of kept weights
  const uint4* x;
  const float* x_scales;  // one for each row of 8-bit activations
  const void* bias;
  void* y;
  int M, N, K;  // K is a multiple of 16
  Routes routes;

  __device__ int steps() const { return (K + STEP_COLUMNS - 1) / STEP_COLUMNS; }
  __device__ int tiles() const { return (N + TILE_ROWS - 1) / TILE_ROWS; }

  // The rows that this block takes. Without experts, they are the `index`th ROWS of them.
  template <bool EXPERTS, int ROWS>
  __device__ Batch batch(u32 index) const {
    if constexpr (EXPERTS) return routes.batch<ROWS>();
    else return {0, int(index * ROWS), M, int(index * ROWS)};
  }
};

// Whether a codec's weights lie between two Hadamard rotations. x then holds M rows for each part of the layer, and
// `extra` has the part of each 128 outputs.
template <class Codec>
constexpr bool ROTATED = false;

template <class Codec>
__device__ int first_row_of_part(const Operands& op, int column) {
  if constexpr (ROTATED<Codec>) return static_cast<const int*>(op.extra)[column / 128] * op.M;
  else return 0;
}

// Turn sums into outputs. Thread i fetches those of the block's column i and row i before it multiplies, and
// shares them afterwards, so that the end of a kernel never waits for memory.
template <class Codec, class Out>
struct Factors {
  float scale, x_scale;
  typename Out::Stored bias;

  static __device__ Factors fetch(const Operands& op, int expert, int column, int row,
                                  bool row_scales = Codec::ROUNDED) {
    column = expert * op.N + min(column, op.N - 1);
    return {Codec::output_scale(op, column), row_scales ? op.x_scales[min(row, op.M - 1)] : 1,
            op.bias ? static_cast<const typename Out::Stored*>(op.bias)[column] : typename Out::Stored()};
  }
  __device__ typename Out::Stored apply(float sum, const Factors& row) const {
    return Out::write(sum * (scale / Codec::UNIT) * (Codec::ROUNDED ? row.x_scale : 1) + Out::read(bias));
  }
};

template <int VECTORS>
__device__ void load_codes(uint4 (&codes)[VECTORS], const Operands& op, int tile, int step) {
  const uint4* first = op.codes + size_t(tile * op.steps() + step) * (VECTORS * 32) + threadIdx.x % 32;
#pragma unroll
  for (int v = 0; v < VECTORS; v++) codes[v] = stream(first + v * 32);
}

// A lane's view of x during one step. Four lanes read one chunk, 64 adjacent bytes of a row, and the
// weights are stored in whichever column order that hands to the tensor core.
// EARLY: all of a step's loads start at once. That hides their latency, where there are registers for it.
template <int BATCH8, int CHUNKS, bool RAGGED, bool EARLY>
struct Activations {
  const uint4* rows[BATCH8];
  int at, end;  // in 16-byte vectors
  uint4 held[BATCH8][CHUNKS];

  __device__ void begin(int step) {
    at = step * CHUNKS * 4 + threadIdx.x % 4;
    if constexpr (EARLY) {
#pragma unroll
      for (int i = 0; i < BATCH8 * CHUNKS; i++) held[i / CHUNKS][i % CHUNKS] = read(i / CHUNKS, i % CHUNKS);
      __syncwarp();  // or the compiler moves each load down to its use
    }
  }
  __device__ uint4 load(int b, int chunk) const { return EARLY ? held[b][chunk] : read(b, chunk); }
  __device__ uint4 read(int b, int chunk) const {
    int i = at + chunk * 4;
    return !RAGGED || i < end ? rows[b][i] : uint4{};
  }
};

// Adds up the warps' sums, and writes the block's part of y.
template <class Codec, class Out, int TILES, int BATCH8, int WARPS>
__device__ void write_output(const Operands& op, const Batch& batch, typename Codec::Sum (&sums)[TILES][BATCH8][4],
                             const Factors<Codec, Out>& own) {
  constexpr int WIDTH = TILES * TILE_ROWS;
  static_assert(WIDTH <= 32 && BATCH8 * 8 <= 32);
  __shared__ Factors<Codec, Out> factors[32];
  __shared__ typename Codec::Sum partial[WARPS][BATCH8 * 8][WIDTH + 4];  // + 4: no bank conflicts
  int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < TILES; i++)
#pragma unroll
    for (int b = 0; b < BATCH8; b++)
#pragma unroll
      for (int e = 0; e < 4; e++) partial[warp][b * 8 + t * 2 + e % 2][i * 16 + g + e / 2 * 8] = sums[i][b][e];
  if (threadIdx.x < 32) factors[threadIdx.x] = own;
  __syncthreads();

  int rows = min(batch.end - batch.first, BATCH8 * 8);
  for (int out = threadIdx.x; out < rows * WIDTH; out += WARPS * 32) {
    int m = batch.first + out / WIDTH, n = blockIdx.x * WIDTH + out % WIDTH;
    if (n >= op.N) continue;
    typename Codec::Sum sum = 0;
#pragma unroll
    for (int w = 0; w < WARPS; w++) sum += partial[w][out / WIDTH][out % WIDTH];
    static_cast<typename Out::Stored*>(op.y)[size_t(m) * op.N + n] =
        factors[out % WIDTH].apply(sum, factors[out / WIDTH]);
  }
}

// RESIDENT: blocks that must fit on a multiprocessor. The compiler spends every register that this leaves.
// UNROLL: steps whose weights a warp has in flight.
// RAGGED: K is no multiple of UNROLL steps. Past the end a warp rereads the last weights, and x is zero.
// ROUND: x is one 16-bit row, which each block rounds to 8 bits in shared memory.
template <class Codec, class Out, int TILES, int BATCH8, int WARPS, int RESIDENT, int UNROLL, bool RAGGED, bool ROUND,
          bool EXPERTS>
__global__ void __launch_bounds__(WARPS * 32, RESIDENT) product(const Operands op) {
  constexpr int INPUT_BYTES = sizeof(typename Codec::Input::Stored), STRIDE = WARPS * UNROLL;
  const int lane = threadIdx.x % 32, steps = op.steps(), last_tile = op.tiles() - 1;
  int first = threadIdx.x / 32 * UNROLL;
  const Batch batch = op.batch<EXPERTS, BATCH8 * 8>(blockIdx.y);
  release_next_kernel();  // only now, so that the routes are settled for all later kernels
  if (EXPERTS && batch.first >= batch.end) return wait_for_previous_kernel();

  typename Codec::Tile weights[UNROLL][TILES];
  auto load_weights = [&](int step) {
    if (step >= steps) return;
#pragma unroll
    for (int u = 0; u < UNROLL; u++)
#pragma unroll
      for (int i = 0; i < TILES; i++)
        weights[u][i] = Codec::load(op, batch.expert * op.tiles() + min(blockIdx.x * TILES + i, last_tile),
                                    RAGGED ? min(step + u, steps - 1) : step + u);
  };
  load_weights(first);
  const int part = first_row_of_part<Codec>(op, blockIdx.x * TILES * TILE_ROWS);
  wait_for_previous_kernel();

  Activations<BATCH8, 2 * INPUT_BYTES, RAGGED, Codec::SPARSE && BATCH8 <= 2> x;
  x.end = op.K * INPUT_BYTES / 16;
  auto factors = Factors<Codec, Out>::fetch(op, batch.expert, blockIdx.x * TILES * TILE_ROWS + lane, batch.input + lane,
                                            Codec::ROUNDED && !ROUND);
  if constexpr (ROUND) {
    static_assert(!EXPERTS);
    extern __shared__ uint4 rounded[];
    factors.x_scale =
        round_row<Out, typename Codec::Input, WARPS * 32>(op.x, (uint2*)rounded, op.K / 8, op.x_scales, 0, 1);
    x.rows[0] = rounded;
    __syncthreads();
  } else {
    const u32 last_row = batch.end - 1 + (batch.input - batch.first);
#pragma unroll
    for (int b = 0; b < BATCH8; b++)
      x.rows[b] = op.x + size_t(part + min(batch.input + b * 8 + lane / 4, last_row)) * x.end;
  }

  typename Codec::Sum sums[TILES][BATCH8][4] = {};
#pragma unroll 1  // a rotated loop would interleave the loads with the products, and wait for each
  for (; first < steps; first += STRIDE) {
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      x.begin(first + u);
      Codec::multiply(sums, weights[u], x);
    }
    load_weights(first + STRIDE);
  }
  write_output<Codec, Out, TILES, BATCH8, WARPS>(op, batch, sums, factors);
}
