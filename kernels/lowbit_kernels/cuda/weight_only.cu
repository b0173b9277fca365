// Integer or FP8 weights, unpacked in registers, times bf16 or fp16 activations.
// weight_only.py packs the weights, and defines their layout.
#include "unpacking.cuh"

struct INT2 {};
struct INT3 {};
struct INT4 {};

// A lane's share of a tile's codes. `word` is word i of a chunk, and each of its halves starts with two codes:
// of row g and of row g + 8, a byte or else a nibble each. 2-bit codes lie `shift` bits into their nibble.
template <class Code>
struct Codes {
  static constexpr int BITS = same<Code, INT2> ? 2 : same<Code, INT4> ? 4 : 8, VECTORS = BITS / 2;
  static constexpr int CHUNKS_IN_WORD = BITS == 8 ? 1 : 2;
  uint4 vectors[VECTORS];

  __device__ void load(const Operands& op, int tile, int step) { load_codes(vectors, op, tile, step); }
  __device__ void read(const uint4* tile) {
#pragma unroll
    for (int v = 0; v < VECTORS; v++) vectors[v] = tile[v * 32 + threadIdx.x % 32];
  }
  __device__ void load_half(const Staged& tile, int half) {
#pragma unroll
    for (int v = half * VECTORS / 2; v <= (half * VECTORS + VECTORS - 1) / 2; v++) vectors[v] = tile.transposed(v);
  }
  __device__ u32 word(int chunk, int i) const {
    return word_of(vectors[chunk * VECTORS / 4], i) >> chunk % CHUNKS_IN_WORD * 8;
  }
  static __device__ int shift(int chunk) { return BITS == 2 ? chunk / 2 * 2 : 0; }
};

// The low two bits are stored as INT2 is, and the third bits follow them. Merged, they read as INT4 does.
template <>
struct Codes<INT3> {
  static constexpr int BITS = 3;
  uint4 low;
  u32 high[2];  // each for two words of `low`: two bits of every nibble for each

  __device__ void load(const Operands& op, int tile, int step) {
    const uint4* first = op.codes + size_t(tile * op.steps() + step) * 48;
    low = stream(first + threadIdx.x % 32);
    const uint2 both = stream((const uint2*)(first + 32) + threadIdx.x % 32);
    high[0] = both.x, high[1] = both.y;
  }
  __device__ void read(const uint4* tile) {
    const uint2 both = ((const uint2*)(tile + 32))[threadIdx.x % 32];
    low = tile[threadIdx.x % 32], high[0] = both.x, high[1] = both.y;
  }
  // As in `transposed`, word i gets what lane 4g + i holds for its word t.
  __device__ void load_half(const Staged& tile, int) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    low = tile.transposed(0);
#pragma unroll
    for (int j = 0; j < 2; j++) {
      const u32* lanes = (const u32*)tile.code_byte(512 + g * 32 + j * 16) + t / 2;
      high[j] = merge(lanes[0] >> t % 2 * 2, lanes[2] << 2 - t % 2 * 2);
    }
  }
  __device__ u32 word(int chunk, int i) const {
    const int bit = i % 2 * 2 + chunk / 2;  // of a nibble of `high`, on its way to bit 2
    const u32 third = bit < 2 ? high[i / 2] << 2 - bit : high[i / 2] >> bit - 2;
    return merge(word_of(low, i) >> chunk / 2 * 2, third) >> chunk % 2 * 8;
  }
  static __device__ int shift(int) { return 0; }

  // Each nibble's low two bits from a, and its high two from b.
  static __device__ u32 merge(u32 a, u32 b) {
    asm("lop3.b32 %0,%1,%2,0x33333333,0xe4;" : "=r"(a) : "r"(a), "r"(b));
    return a;
  }
};

// GROUP is the number of columns that share a scale: a multiple of 8, or 0 for the whole row.
// A weight is (code - zero point) * scale with ZEROS, and code * scale + offset with OFFSETS.
template <class T, class Code, class Scale, int GROUP, bool ZEROS, bool OFFSETS>
struct WeightOnly {
  using Input = T;
  using Sum = float;
  static constexpr int BITS = Codes<Code>::BITS;
  // A span is a run of 32-column chunks over which a lane's scale stays the same.
  static constexpr int SPANS = GROUP % 128 == 0 ? 1 : GROUP % 64 == 0 ? 2 : 4, CHUNKS = 4 / SPANS;
  // Scaling a span's sums is cheaper and more exact than scaling its weights. It needs the four
  // lanes that share a chunk to share a scale, and no offset.
  static constexpr bool SCALE_SUMS = GROUP % 32 == 0 && !OFFSETS;
  // One instruction can centre and scale a code where the zero point, as a number, is a power of two.
  static constexpr bool SCALES_FOR_FREE = same<T, BF16> && !same<Code, FP8> && !ZEROS;
  static constexpr u32 MIDDLE = OFFSETS ? 0 : 0x00010001 << BITS - 1;

  static constexpr bool ROUNDED = false, SPARSE = false;
  static constexpr float UNIT = same<Code, FP8> ? 1 : T::BYTE_UNIT;
  static constexpr int CODE_BYTES = BITS * 256, OPERANDS = 4, SCALE_BYTES = SPANS * 8 * sizeof(typename Scale::Pair),
                       EXTRA_BYTES = OFFSETS ? SCALE_BYTES : ZEROS * SPANS * 16;

  struct Tile {
    Codes<Code> codes;
    typename Scale::Pair scales[SPANS], offsets[SPANS];  // of rows g and g + 8
    u16 zeros[SPANS];                                    // likewise, a byte each
  };

  static __device__ Tile load(const Operands& op, int tile, int step) {
    Tile w;
    w.codes.load(op, tile, step);
#pragma unroll
    for (int s = 0; s < SPANS; s++) {
      u32 group = tile;
      if constexpr (GROUP > 0) {
        u32 column = step * STEP_COLUMNS + s * CHUNKS * 32 + (GROUP % 32 ? threadIdx.x % 4 * 8 : 0);
        group = tile * ((u32(op.steps()) * STEP_COLUMNS + GROUP - 1) / GROUP) + column / GROUP;
      }
      u32 index = group * 8 + threadIdx.x % 32 / 4;
      w.scales[s] = static_cast<const typename Scale::Pair*>(op.scales)[index];
      if constexpr (ZEROS) w.zeros[s] = static_cast<const u16*>(op.extra)[index];
      if constexpr (OFFSETS) w.offsets[s] = static_cast<const typename Scale::Pair*>(op.extra)[index];
    }
    return w;
  }

  // For groups of 32, 64 and 128, from one step's bytes in shared memory.
  static __device__ Tile read(const u8* codes, const u8* scales, const u8* extra) {
    Tile w;
    w.codes.read((const uint4*)codes);
#pragma unroll
    for (int span = 0; span < SPANS; span++) read_span(w, span, scales, extra);
    return w;
  }

  static __device__ void read_span(Tile& w, int span, const void* scales, const void* extra) {
    const int index = span * 8 + threadIdx.x % 32 / 4;
    if constexpr (ZEROS) w.zeros[span] = ((const u16*)extra)[index];
    if constexpr (OFFSETS) w.offsets[span] = ((const typename Scale::Pair*)extra)[index];
    w.scales[span] = ((const typename Scale::Pair*)scales)[index];
  }

  // The two codes of row g + 8 `row` in `word`, less their zero point, times UNIT. They are exact, unless SCALED.
  template <bool SCALED>
  static __device__ u32 decode(u32 word, int chunk, int row, u32 zero, u32 scale) {
    if constexpr (same<Code, FP8>) {  // move the fields into place, then correct the exponent's bias
      word >>= 8 * row;
      u32 bits = (word & 0x00800080) << 8 | (word & 0x007f007f) << (same<T, BF16> ? 4 : 7);
      return times<T>(bits, same<T, BF16> ? 0x7b807b80 : 0x5c005c00);
    } else {  // a code stays where it is in its byte, and the factor makes up for that
      const int shift = BITS < 8 ? 4 * row + Codes<Code>::shift(chunk) : 0;
      u32 codes = BITS < 8 ? splice(word, ((1 << BITS) - 1) * 0x00010001 << shift, T::BYTE_BASE)
                           : __byte_perm(word, T::BYTE_BASE, row ? 0x5351 : 0x5250);
      u32 factor = T::BYTE_FACTOR - shift * T::DOUBLING, minus_zero = zero << shift | T::BYTE_BASE | 0x80008000;
      if constexpr (SCALED) factor = times<T>(factor, scale);
      return T::fma(codes, factor, times<T>(minus_zero, factor));
    }
  }

  template <bool SCALED>
  static __device__ void unpack(u32 (&a)[4], const Tile& w, int chunk, int j) {
    const int span = chunk / CHUNKS;
#pragma unroll
    for (int e = 0; e < 4; e++) {
      const int row = e % 2;
      u32 word = w.codes.word(chunk, 2 * j + e / 2);
      u32 zero = ZEROS ? __byte_perm(w.zeros[span], 0, row ? 0x4141 : 0x4040) : MIDDLE;
      a[e] = decode<false>(word, chunk, row, zero, 0);
      if constexpr (OFFSETS && same<Scale, T>) {
        u32 offsets = times<T>(w.offsets[span], T::narrow(UNIT, UNIT));
        a[e] = T::fma(a[e], both_halves(w.scales[span], row), both_halves(offsets, row));
      } else if constexpr (OFFSETS) {
        float2 codes = T::widen(a[e]), scales = Scale::widen(w.scales[span]), offsets = Scale::widen(w.offsets[span]);
        float scale = row ? scales.y : scales.x, offset = (row ? offsets.y : offsets.x) * UNIT;
        a[e] = T::narrow(codes.x * scale + offset, codes.y * scale + offset);
      } else if constexpr (SCALED && same<Scale, T>) {
        u32 scale = both_halves(w.scales[span], row);
        a[e] = SCALES_FOR_FREE ? decode<true>(word, chunk, row, zero, scale) : times<T>(a[e], scale);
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
      for (int chunk = s * CHUNKS; chunk < (s + 1) * CHUNKS; chunk++)
        multiply_chunk<WeightOnly, !SCALE_SUMS>(span, w, x, chunk);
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
    w.codes.load_half(tile, half);
#pragma unroll
    for (int o = 0; o < OPERANDS; o++) {
      const int chunk = half * 2 + o / 2;
      read_span(w, chunk / CHUNKS, tile.scales, tile.extra);
      unpack<true>(a[o], w, chunk, o % 2);
    }
  }

  static __device__ float output_scale(const Operands&, int) { return 1; }
};
