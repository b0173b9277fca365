// A norm and the ternary product of its one row, in one launch, on Hopper. The twin is in staged.py.
//
// Such a product is so short that waiting takes most of its time. So each multiprocessor gets one block, which copies
// all of its weights to shared memory while earlier kernels still run. After the wait, only the row is left to read.
#include "pointwise.cuh"
#include "w2a8.cu"

__device__ constexpr int largest_divisor(int n, int most) { return n % most ? largest_divisor(n, most - 1) : most; }

// Adds this warp's steps of TILES tiles, times x, to `sums`. All three are in shared memory.
template <int WARPS, int TILES, int STEPS>
__device__ void multiply_staged(int* sums, const uint4* codes, const uint4* x) {
  constexpr int AT_ONCE = largest_divisor(TILES, 5);  // more would need too many registers
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  Activations<1, 2, false, true> input = {{x}};
#pragma unroll 1
  for (int first = 0; first < TILES; first += AT_ONCE) {
    int own[AT_ONCE][1][1][4] = {};
#pragma unroll(TILES <= 2 ? 3 : 1)
    for (int step = (warp + first) % WARPS; step < STEPS; step += WARPS) {
      input.begin(step);
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const W2A8::Tile weights[1] = {{{codes[((first + i) * STEPS + step) * 32 + lane]}}};
        W2A8::multiply(own[i], weights, input);
      }
    }
    // Lanes 4 g and 4 g + 1 add rows g and g + 8. The sums are integers, so their order does not matter.
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      if (lane % 4 < 2)
        atomicAdd(sums + (first + i) * TILE_ROWS + lane % 2 * 8 + lane / 4, lane % 2 ? own[i][0][0][2] : own[i][0][0][0]);
  }
}

// With a GATE, the first half of the outputs gates the second, and a block takes TILES tiles of each half.
template <class T, int THREADS, int TILES, int STEPS, bool BRANCH_NORM, bool RESIDUAL, bool NORM, Activation GATE>
__global__ void __launch_bounds__(THREADS, 1024 / THREADS) staged_product(const Rows input, const Operands op) {
  constexpr int PARTS = GATE == Activation::none ? 1 : 2, WIDTH = TILES * TILE_ROWS, VECTORS = STEPS * 32;
  constexpr int EACH = (STEPS * STEP_COLUMNS / 8 + THREADS - 1) / THREADS;
  static_assert(PARTS * WIDTH <= THREADS);
  extern __shared__ uint4 codes[];  // [PARTS][TILES][VECTORS]
  __shared__ uint4 x[STEPS][STEP_COLUMNS / 16];
  __shared__ int sums[PARTS * WIDTH];
  __shared__ Barrier copied;
  release_next_kernel();
  const int tiles = op.tiles() / PARTS, outputs = op.N / PARTS, n = blockIdx.x * WIDTH + threadIdx.x;
  if (threadIdx.x == 0) {
    const int first = blockIdx.x * TILES, bytes = min(TILES, tiles - first) * STEPS * W2A8::CODE_BYTES;
    copied.init(1);
    copied.arrive_expecting(PARTS * bytes);
    for (int part = 0; part < PARTS; part++)
      copy_bytes(codes + part * TILES * VECTORS, op.codes + size_t(part * tiles + first) * VECTORS, bytes, copied);
  }
  const bool writes = threadIdx.x < WIDTH && n < outputs;
  Factors<W2A8, T> factors[PARTS] = {};
  for (int part = 0; writes && part < PARTS; part++)
    factors[part] = Factors<W2A8, T>::fetch(op, 0, part * outputs + n, 0, false);
  if (threadIdx.x < PARTS * WIDTH) sums[threadIdx.x] = 0;
  if (threadIdx.x < STEP_COLUMNS / 16) x[STEPS - 1][threadIdx.x] = {};  // the row may end within its last step

  factors[0].x_scale =
      prepare_row<T, INT8, THREADS, EACH, Activation::none, BRANCH_NORM, RESIDUAL, NORM>(input, 0, x, blockIdx.x == 0);
  __syncthreads();
  copied.wait(0);
  multiply_staged<THREADS / 32, PARTS * TILES, STEPS>(sums, codes, x[0]);
  __syncthreads();
  if (!writes) return;
  u16 y = factors[0].apply(sums[threadIdx.x], factors[0]);
  if constexpr (PARTS == 2)
    y = times<T>(factors[1].apply(sums[WIDTH + threadIdx.x], factors[0]), T::write(activate<GATE>(T::read(y))));
  static_cast<u16*>(op.y)[n] = y;
}
