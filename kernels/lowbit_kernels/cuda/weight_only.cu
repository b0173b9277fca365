// W4A16 and W8A16: integer or FP8 weights, unpacked in registers, times bf16 or fp16 activations.
// weight_only.py packs the weights, and defines their layout.
#include "tiled.cuh"

struct INT4 {};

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

// GROUP is the number of columns that share a scale: a multiple of 8, or 0 for the whole row.
template <class T, class Code, class Scale, int GROUP, bool ZEROS>
struct WeightOnly {
  using Input = T;
  using Sum = float;
  static constexpr int VECTORS = same<Code, INT4> ? 2 : 4;
  // A span is a run of 32-column chunks over which a lane's scale stays the same.
  static constexpr int SPANS = GROUP % 128 == 0 ? 1 : GROUP % 64 == 0 ? 2 : 4, CHUNKS = 4 / SPANS;
  // Scaling a span's sums is cheaper and more exact than scaling its weights. It needs the four
  // lanes that share a chunk to share a scale.
  static constexpr bool SCALE_SUMS = GROUP % 32 == 0;
  // One instruction can centre and scale a code where the zero point, as a number, is a power of two.
  static constexpr bool SCALES_FOR_FREE = same<T, BF16> && !same<Code, FP8> && !ZEROS;
  static constexpr u32 MIDDLE = same<Code, INT4> ? 0x00080008 : 0x00800080;

  static constexpr bool ROUNDED = false, SPARSE = false;
  static constexpr float UNIT = same<Code, FP8> ? 1 : T::BYTE_UNIT;
  static constexpr int OPERANDS = 4, SCALE_BYTES = SPANS * 8 * sizeof(typename Scale::Pair),
                       EXTRA_BYTES = ZEROS * SPANS * 16;

  struct Tile {
    uint4 codes[VECTORS];
    typename Scale::Pair scales[SPANS];  // of rows g and g + 8
    u16 zeros[SPANS];                    // likewise, a byte each
  };

  static __device__ Tile load(const Operands& op, int tile, int step) {
    Tile w;
    load_codes(w.codes, op, tile, step);
#pragma unroll
    for (int s = 0; s < SPANS; s++) {
      u32 group = tile;
      if constexpr (GROUP > 0) {
        u32 column = step * STEP_COLUMNS + s * CHUNKS * 32 + (SCALE_SUMS ? 0 : threadIdx.x % 4 * 8);
        group = tile * ((u32(op.steps()) * STEP_COLUMNS + GROUP - 1) / GROUP) + column / GROUP;
      }
      u32 index = group * 8 + threadIdx.x % 32 / 4;
      w.scales[s] = static_cast<const typename Scale::Pair*>(op.scales)[index];
      if constexpr (ZEROS) w.zeros[s] = static_cast<const u16*>(op.extra)[index];
    }
    return w;
  }

  // The two codes of row g + 8 `row` in `word`, less their zero point, times UNIT. They are exact, unless SCALED.
  template <bool SCALED>
  static __device__ u32 decode(u32 word, int row, u32 zero, u32 scale) {
    if constexpr (same<Code, FP8>) {  // move the fields into place, then correct the exponent's bias
      word >>= 8 * row;
      u32 bits = (word & 0x00800080) << 8 | (word & 0x007f007f) << (same<T, BF16> ? 4 : 7);
      return times<T>(bits, same<T, BF16> ? 0x7b807b80 : 0x5c005c00);
    } else {  // a byte's upper nibble stays where it is, and the factor makes up for that
      const int shift = same<Code, INT4> ? 4 * row : 0;
      u32 codes = same<Code, INT4> ? splice(word, 0x000f000f << shift, T::BYTE_BASE)
                                   : __byte_perm(word, T::BYTE_BASE, row ? 0x5351 : 0x5250);
      u32 factor = T::BYTE_FACTOR - shift * T::DOUBLING, minus_zero = zero << shift | T::BYTE_BASE | 0x80008000;
      if constexpr (SCALED) factor = times<T>(factor, scale);
      return T::fma(codes, factor, times<T>(minus_zero, factor));
    }
  }

  // The 16 x 16 operand for half j of a chunk. Even registers hold row g, and odd ones row g + 8.
  template <bool SCALED>
  static __device__ void unpack(u32 (&a)[4], const Tile& w, int chunk, int j) {
    constexpr int CHUNKS_IN_VECTOR = 4 / VECTORS;
    const int span = chunk / CHUNKS;
#pragma unroll
    for (int e = 0; e < 4; e++) {
      const int row = e % 2;
      u32 word = word_of(w.codes[chunk / CHUNKS_IN_VECTOR], 2 * j + e / 2) >> chunk % CHUNKS_IN_VECTOR * 8;
      u32 zero = ZEROS ? __byte_perm(w.zeros[span], 0, row ? 0x4141 : 0x4040) : MIDDLE;
      a[e] = decode<false>(word, row, zero, 0);
      if constexpr (SCALED && same<Scale, T>) {
        u32 scale = __byte_perm(w.scales[span], 0, row ? 0x3232 : 0x1010);
        a[e] = SCALES_FOR_FREE ? decode<true>(word, row, zero, scale) : times<T>(a[e], scale);
      } else if constexpr (SCALED) {
        float2 codes = T::widen(a[e]), scales = Scale::widen(w.scales[span]);
        float scale = row ? scales.y : scales.x;
        a[e] = T::narrow(codes.x * scale, codes.y * scale);
      }
    }
  }

  template <int TILES, int BATCH8, class X>
  static __device__ void multiply(float (&sums)[TILES][BATCH8][4], const Tile (&w)[TILES], const X& x) {
#pragma unroll
    for (int s = 0; s < SPANS; s++) {
      float span[TILES][BATCH8][4] = {};
#pragma unroll
      for (int chunk = s * CHUNKS; chunk < (s + 1) * CHUNKS; chunk++) {
        uint4 v[BATCH8];
#pragma unroll
        for (int b = 0; b < BATCH8; b++) v[b] = x.load(b, chunk);
#pragma unroll
        for (int i = 0; i < TILES; i++)
#pragma unroll
          for (int j = 0; j < 2; j++) {
            u32 a[4];
            unpack<!SCALE_SUMS>(a, w[i], chunk, j);
#pragma unroll
            for (int b = 0; b < BATCH8; b++) mma<T>(span[i][b], a, word_of(v[b], 2 * j), word_of(v[b], 2 * j + 1));
          }
      }
#pragma unroll
      for (int i = 0; i < TILES; i++) {
        float2 scale = SCALE_SUMS ? Scale::widen(w[i].scales[s]) : float2{1, 1};
#pragma unroll
        for (int b = 0; b < BATCH8; b++)
#pragma unroll
          for (int e = 0; e < 4; e++) sums[i][b][e] += (e / 2 ? scale.y : scale.x) * span[i][b][e];
      }
    }
  }

  // For groups that are whole spans: 32, 64, multiples of 128, and the row.
  static __device__ int side_entry(int step) { return GROUP ? step / ((GROUP + 127) / 128 + !GROUP) : 0; }

  static __device__ void prepare(u32 (&a)[OPERANDS][4], u32&, const Staged& tile, int half) {
    Tile w;
#pragma unroll
    for (int v = half * VECTORS / 2; v < (half + 1) * VECTORS / 2; v++) w.codes[v] = tile.transposed(v);
#pragma unroll
    for (int o = 0; o < OPERANDS; o++) {
      const int chunk = half * 2 + o / 2, span = chunk / CHUNKS, index = span * 8 + threadIdx.x % 32 / 4;
      if constexpr (ZEROS) w.zeros[span] = ((const u16*)tile.extra)[index];
      w.scales[span] = ((const typename Scale::Pair*)tile.scales)[index];
      unpack<true>(a[o], w, chunk, o % 2);
    }
  }

  static __device__ float output_scale(const Operands&, int) { return 1; }
};

// Writes the weights to y as a dense matrix, padded to whole tiles, for cuBLAS. A warp does one tile.
template <class Codec, int WARPS>
__global__ void __launch_bounds__(WARPS * 32) expand(const Operands op) {
  using T = typename Codec::Input;
  int tile = blockIdx.x, step = blockIdx.y * WARPS + threadIdx.x / 32, g = threadIdx.x % 32 / 4;
  wait_for_previous_kernel();
  if (step >= op.steps()) return;
  typename Codec::Tile w = Codec::load(op, tile, step);
  size_t pitch = op.steps() * (STEP_COLUMNS / 8);
  uint4* out = static_cast<uint4*>(op.y) + (tile * TILE_ROWS + g) * pitch + step * 16 + threadIdx.x % 4;
#pragma unroll
  for (int chunk = 0; chunk < 4; chunk++) {
    u32 a[2][4];
#pragma unroll
    for (int j = 0; j < 2; j++) {
      Codec::template unpack<true>(a[j], w, chunk, j);
#pragma unroll
      for (u32& pair : a[j]) pair = times<T>(pair, T::narrow(1 / Codec::UNIT, 1 / Codec::UNIT));
    }
    out[chunk * 4] = {a[0][0], a[0][2], a[1][0], a[1][2]};
    out[chunk * 4 + 8 * pitch] = {a[0][1], a[0][3], a[1][1], a[1][3]};
  }
}
