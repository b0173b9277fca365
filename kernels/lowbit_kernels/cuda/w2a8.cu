// W1.58A8: 2-bit weights, unpacked in registers, times int8 activations, with exact int32 sums.
// w2a8.py packs the weights, and defines their layout.
#include "tiled.cuh"

struct W2A8 {
  using Input = INT8;
  using Sum = int;
  static constexpr bool ROUNDED = true, SPARSE = false;
  static constexpr float UNIT = 64;
  static constexpr int CODE_BYTES = 512, OPERANDS = 2, SCALE_BYTES = 0, EXTRA_BYTES = 0;

  struct Tile {
    uint4 codes[1];
  };

  static __device__ Tile load(const Operands& op, int tile, int step) {
    Tile w;
    load_codes(w.codes, op, tile, step);
    return w;
  }

  static __device__ Tile read(const u8* codes, const u8*, const u8*) {
    return {{((const uint4*)codes)[threadIdx.x % 32]}};
  }

  // A two's-complement code in a byte's top two bits reads as 64 times its value, so there is no sign to
  // extend and no offset to subtract.
  static __device__ void unpack(u32 (&a)[4], uint4 codes, int chunk, int j) {
#pragma unroll
    for (int e = 0; e < 4; e++) a[e] = word_of(codes, 2 * j + e / 2) << (6 - 4 * chunk - e % 2 * 2) & 0xc0c0c0c0;
  }

  template <int TILES, int BATCH8, class X>
  static __device__ void multiply(int (&sums)[TILES][BATCH8][4], const Tile (&w)[TILES], const X& x) {
#pragma unroll
    for (int chunk = 0; chunk < 2; chunk++) {
      uint4 v[BATCH8];
#pragma unroll
      for (int b = 0; b < BATCH8; b++) v[b] = x.load(b, chunk);
#pragma unroll
      for (int i = 0; i < TILES; i++)
#pragma unroll
        for (int j = 0; j < 2; j++) {
          u32 a[4];
          unpack(a, w[i].codes[0], chunk, j);
#pragma unroll
          for (int b = 0; b < BATCH8; b++) {
            int(&d)[4] = sums[i][b];
            asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
                : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
                : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(word_of(v[b], 2 * j)),
                  "r"(word_of(v[b], 2 * j + 1)));
          }
        }
    }
  }

  static __device__ int side_entry(int) { return 0; }

  static __device__ void prepare(u32 (&a)[OPERANDS][4], u32&, const Staged& tile, int half) {
    uint4 codes = tile.transposed(0);
    unpack(a[0], codes, half, 0), unpack(a[1], codes, half, 1);
  }

  static __device__ float output_scale(const Operands& op, int n) {
    return __ldg(static_cast<const float*>(op.scales) + n);
  }
};
