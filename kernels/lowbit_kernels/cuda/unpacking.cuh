// What the codecs share that unpack weights to the activations' own 16-bit type. Such a Codec adds:
//   unpack   the 16 x 16 operand for half j of a 32-column chunk. Even registers hold row g, and odd ones row g + 8.
#pragma once
#include "tiled.cuh"

template <class T>
__device__ void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(TYPE)                                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                       \
      ".f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"                    \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (same<T, BF16>) MMA("bf16"); else MMA("f16");
#undef MMA
}

// Adds one chunk of TILES tiles to the sums. SCALED: the weights are multiplied by their scales first.
template <class Codec, bool SCALED, int TILES, int BATCH8, class X>
__device__ void multiply_chunk(float (&sums)[TILES][BATCH8][4], const typename Codec::Tile (&w)[TILES], const X& x,
                               int chunk) {
  uint4 v[BATCH8];
#pragma unroll
  for (int b = 0; b < BATCH8; b++) v[b] = x.load(b, chunk);
#pragma unroll
  for (int i = 0; i < TILES; i++)
#pragma unroll
    for (int j = 0; j < 2; j++) {
      u32 a[4];
      Codec::template unpack<SCALED>(a, w[i], chunk, j);
#pragma unroll
      for (int b = 0; b < BATCH8; b++)
        mma<typename Codec::Input>(sums[i][b], a, word_of(v[b], 2 * j), word_of(v[b], 2 * j + 1));
    }
}

// Writes the weights to y as a dense matrix, padded to whole tiles, for cuBLAS. A warp does one tile.
template <class Codec, int WARPS>
__global__ void __launch_bounds__(WARPS * 32) expand(const Operands op) {
  using T = typename Codec::Input;
  int tile = blockIdx.x, step = blockIdx.y * WARPS + threadIdx.x / 32, row = tile * TILE_ROWS + threadIdx.x % 32 / 4;
  wait_for_previous_kernel();
  if (step >= op.steps()) return;
  typename Codec::Tile w = Codec::load(op, tile, step);
  const float factors[2] = {Codec::output_scale(op, min(row, op.N - 1)) / Codec::UNIT,
                            Codec::output_scale(op, min(row + 8, op.N - 1)) / Codec::UNIT};
  size_t pitch = op.steps() * (STEP_COLUMNS / 8);
  uint4* out = static_cast<uint4*>(op.y) + row * pitch + step * 16 + threadIdx.x % 4;
#pragma unroll
  for (int chunk = 0; chunk < 4; chunk++) {
    u32 a[2][4];
#pragma unroll
    for (int j = 0; j < 2; j++) {
      Codec::template unpack<true>(a[j], w, chunk, j);
#pragma unroll
      for (int e = 0; e < 4; e++) {
        float2 pair = T::widen(a[j][e]);
        a[j][e] = T::narrow(pair.x * factors[e % 2], pair.y * factors[e % 2]);
      }
    }
    out[chunk * 4] = {a[0][0], a[0][2], a[1][0], a[1][2]};
    out[chunk * 4 + 8 * pitch] = {a[0][1], a[0][3], a[1][1], a[1][3]};
  }
}
