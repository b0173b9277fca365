// NVFP4 and MXFP4: E2M1 weights, unpacked and scaled in registers, times bf16 or fp16 activations.
// fp4.py packs the weights, and defines their layout.
//
// Both formats' scales are stored alike: a float32 for each row, in `extra`, and for each GROUP of 16 or 32 columns
// a byte with 5 bits of exponent and 3 of mantissa. A weight times that byte is exact in either 16-bit type.
#include "unpacking.cuh"

template <class T, int GROUP>
struct FP4 {
  using Input = T;
  using Sum = float;
  static constexpr int GROUPS_IN_CHUNK = 32 / GROUP;

  static constexpr bool ROUNDED = false, SPARSE = false;
  static constexpr float UNIT = 0x1p-14f;  // fp16's smallest normal number
  static constexpr int CODE_BYTES = 1024, OPERANDS = 4, SCALE_BYTES = GROUPS_IN_CHUNK * 64, EXTRA_BYTES = 0;

  struct Tile {
    uint4 codes[2];    // each for two chunks
    u32 scales[2][2];  // of those chunks, for each half j of a chunk
  };

  // Here all of a lane's eight columns in a chunk lie in one group.
  static __device__ Tile load(const Operands& op, int tile, int step) {
    Tile w;
    load_codes(w.codes, op, tile, step);
    const size_t first = size_t(tile * op.steps() + step) * (SCALE_BYTES / 8);
    const uint2 scales = stream(static_cast<const uint2*>(op.scales) + first + threadIdx.x % 32 * GROUPS_IN_CHUNK / 4);
    w.scales[0][0] = w.scales[0][1] = scales.x, w.scales[1][0] = w.scales[1][1] = scales.y;
    return w;
  }

  // The `width` bits at bit `from` of each half of a word, moved to bit `to`.
  static __device__ u32 field(u32 word, int from, int width, int to) {
    return (to > from ? word << to - from : word >> from - to) & ((1u << width) - 1) * 0x00010001 << to;
  }

  // E2M1 is a 16-bit float with fewer bits, subnormal numbers included: with its fields in place, a code reads as its
  // value times the type's smallest normal number. For bf16, half of the codes need one shift or none.
  static __device__ u32 decode(u32 word, int slot) {
    return field(word, 12 + (slot ^ 1), 1, 15) | field(word, 3 * slot, 3, T::MANTISSA - 1);
  }

  // The scales of rows g and g + 8. In bf16, the exponent's top three bits make up for its smaller normal numbers.
  static __device__ u32 decode_scales(u32 word, int chunk) {
    return field(word, 8 * chunk, 8, T::MANTISSA - 3) | (same<T, BF16> ? 0x70007000 : 0);
  }

  template <bool SCALED>
  static __device__ void unpack(u32 (&a)[4], const Tile& w, int chunk, int j) {
    static_assert(SCALED, "unscaled, the codes are too small to be summed");
    const u32 scales = decode_scales(w.scales[chunk / 2][j], chunk % 2);
#pragma unroll
    for (int e = 0; e < 4; e++) {
      const u32 codes = decode(word_of(w.codes[chunk / 2], 2 * j + e / 2), chunk % 2 * 2 + e % 2);
      a[e] = times<T>(codes, both_halves(scales, e % 2));
    }
  }

  template <int TILES, int BATCH8, class X>
  static __device__ void multiply(float (&sums)[TILES][BATCH8][4], const Tile (&w)[TILES], const X& x) {
#pragma unroll
    for (int chunk = 0; chunk < 4; chunk++) multiply_chunk<FP4, true>(sums, w, x, chunk);
  }

  static __device__ int side_entry(int step) { return step; }

  // In plain order, each operand is one group of 16 columns.
  static __device__ void prepare(u32 (&a)[OPERANDS][4], u32&, const Staged& tile, int half) {
    Tile w;
    w.codes[half] = tile.transposed(half);
#pragma unroll
    for (int j = 0; j < 2; j++) {
      const int group = threadIdx.x % 32 / 4 * GROUPS_IN_CHUNK + j * 16 / GROUP;
      w.scales[half][j] = ((const u32*)tile.scales)[group * 2 + half];
    }
#pragma unroll
    for (int o = 0; o < OPERANDS; o++) unpack<true>(a[o], w, half * 2 + o / 2, o % 2);
  }

  static __device__ float output_scale(const Operands& op, int n) {
    return __ldg(static_cast<const float*>(op.extra) + n);
  }
};
