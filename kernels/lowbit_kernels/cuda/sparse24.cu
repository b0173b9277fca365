// 2:4 sparse weights on the sparse tensor cores, in bf16, fp16, int8 or FP8. Only the kept values and
// their positions are read. sparse24.py packs them, and defines their layout.
#include "tiled.cuh"

template <class T>
struct SumOf {
  using Type = float;
};
template <>
struct SumOf<INT8> {
  using Type = int;
};

// HALF says which two of a row's four lanes supply the positions. The int8 shape uses all four.
template <class T, int HALF>
__device__ void sparse_mma(typename SumOf<T>::Type (&d)[4], uint4 a, uint4 b, u32 positions) {
#define MMA(SHAPE, TYPES, SUM)                                                                         \
  asm("mma.sp::ordered_metadata.sync.aligned." SHAPE ".row.col." TYPES                                 \
      " {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9,%10,%11},{%0,%1,%2,%3},%12,%13;"                            \
      : SUM(d[0]), SUM(d[1]), SUM(d[2]), SUM(d[3])                                                     \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(b.z), "r"(b.w), "r"(positions), \
        "n"(HALF))
  if constexpr (same<T, BF16>) MMA("m16n8k32", "f32.bf16.bf16.f32", "+f");
  if constexpr (same<T, FP16>) MMA("m16n8k32", "f32.f16.f16.f32", "+f");
  if constexpr (same<T, INT8>) MMA("m16n8k64", "s32.s8.s8.s32", "+r");
#undef MMA
}

// Hopper has no FP8 form of mma.sp, and the compiler's stand-in shuffles every weight between lanes.
// Widening to fp16 is exact, and costs one instruction for two values.
__device__ inline uint4 widen_fp8(u32 first, u32 second) {
  uint4 v;
#define WIDEN(LOW, HIGH, WORD)                                                                       \
  asm("{.reg .b16 l,h; mov.b32 {l,h},%2; cvt.rn.f16x2.e4m3x2 %0,l; cvt.rn.f16x2.e4m3x2 %1,h;}" \
      : "=r"(LOW), "=r"(HIGH)                                                                        \
      : "r"(WORD))
  WIDEN(v.x, v.y, first);
  WIDEN(v.z, v.w, second);
#undef WIDEN
  return v;
}

// A lane loads whole groups of four columns of x, but the 16-bit tensor core wants each group's first
// half in an even lane and its second half in the next one.
__device__ inline uint4 split_groups(uint4 v) {
  bool odd = threadIdx.x % 2;
  u32 a = __shfl_xor_sync(~0u, odd ? v.x : v.y, 1), b = __shfl_xor_sync(~0u, odd ? v.z : v.w, 1);
  return odd ? uint4{a, b, v.y, v.w} : uint4{v.x, v.z, a, b};
}

// The same for FP8 in v[0], which makes two fp16 operands.
__device__ inline void split_and_widen_groups(uint4 (&v)[2]) {
  constexpr u32 FIRSTS = 0x5410, SECONDS = 0x7632;
  uint4 halves = split_groups({__byte_perm(v[0].x, v[0].y, FIRSTS), __byte_perm(v[0].x, v[0].y, SECONDS),
                               __byte_perm(v[0].z, v[0].w, FIRSTS), __byte_perm(v[0].z, v[0].w, SECONDS)});
  v[0] = widen_fp8(halves.x, halves.y), v[1] = widen_fp8(halves.z, halves.w);
}

template <class T>
struct Sparse24 {
  using Input = T;
  using Sum = typename SumOf<T>::Type;
  static constexpr bool WIDE = sizeof(typename T::Stored) == 2;
  static constexpr int VECTORS = WIDE ? 4 : 2;  // one for each chunk of x
  static constexpr bool ROUNDED = !WIDE, SPARSE = true;
  static constexpr float UNIT = 1;
  static constexpr int CODE_BYTES = VECTORS * 512, OPERANDS = VECTORS / 2, SCALE_BYTES = 0, EXTRA_BYTES = 256;

  struct Tile {
    uint4 codes[VECTORS];
    uint2 positions;
  };

  static __device__ Tile load(const Operands& op, int tile, int step) {
    Tile w;
    load_codes(w.codes, op, tile, step);
    w.positions =
        stream(static_cast<const uint2*>(op.extra) + size_t(tile * op.steps() + step) * 32 + threadIdx.x % 32);
    return w;
  }

  template <int TILES, int BATCH8, class X>
  static __device__ void multiply(Sum (&sums)[TILES][BATCH8][4], const Tile (&w)[TILES], const X& x) {
#pragma unroll
    for (int half = 0; half < 2; half++)  // 64 columns, and one word of positions
#pragma unroll
      for (int b = 0; b < BATCH8; b++) {
        uint4 v[2] = {x.load(b, WIDE ? 2 * half : half)};
        if constexpr (WIDE) v[0] = split_groups(v[0]), v[1] = split_groups(x.load(b, 2 * half + 1));
        if constexpr (same<T, FP8>) split_and_widen_groups(v);
#pragma unroll
        for (int i = 0; i < TILES; i++) {
          u32 positions = half ? w[i].positions.y : w[i].positions.x;
          if constexpr (WIDE) {
            sparse_mma<T, 0>(sums[i][b], w[i].codes[2 * half], v[0], positions);
            sparse_mma<T, 1>(sums[i][b], w[i].codes[2 * half + 1], v[1], positions);
          } else if constexpr (same<T, FP8>) {
            uint4 a = w[i].codes[half];
            sparse_mma<FP16, 0>(sums[i][b], widen_fp8(a.x, a.y), v[0], positions);
            sparse_mma<FP16, 1>(sums[i][b], widen_fp8(a.z, a.w), v[1], positions);
          } else {
            sparse_mma<T, 0>(sums[i][b], w[i].codes[half], v[0], positions);
          }
        }
      }
  }

  static __device__ int side_entry(int step) { return step; }

  // The stored order of the groups suits the other kernel, and is undone here. The names are those of the
  // layouts in sparse24.py: a lane's bits t = 2 high + low stand for other factors than when it was stored.
  static __device__ void prepare(u32 (&a)[OPERANDS][4], u32& positions, const Staged& tile, int half) {
    const int g = threadIdx.x % 32 / 4, high = threadIdx.x / 2 % 2, low = threadIdx.x % 2;
    auto stored = [&](int t) { return ((const u32*)tile.extra)[(g * 4 + t) * 2 + half]; };
    auto every_other = [](u32 word) { return word & 0x000f000f | word >> 4 & 0x00f000f0; };  // nibble
    if constexpr (WIDE) {
#pragma unroll
      for (int h = 0; h < 2; h++)
#pragma unroll
        for (int b = 0; b < 2; b++) {
          uint2 rows = ((const uint2*)tile.codes(2 * half + h, g, 2 * low + b))[high];
          a[h][2 * b] = rows.x, a[h][2 * b + 1] = rows.y;
        }
      positions = every_other(stored(2 * high) >> 4 * low) | every_other(stored(2 * high + 1) >> 4 * low) << 8;
    } else if constexpr (same<T, FP8>) {
      uint4 v = tile.transposed(half);
#pragma unroll
      for (int e = 0; e < 4; e++)
        a[0][e] = __byte_perm(word_of(v, e / 2), word_of(v, 2 + e / 2), e % 2 ? 0x7632 : 0x5410);
      auto two_lanes = [&](int t) {
        return every_other(__byte_perm(stored(t), stored(t + 2), low ? 0x7632 : 0x5410) >> 4 * high);
      };
      positions = two_lanes(0) | two_lanes(1) << 8;
    } else {
#pragma unroll
      for (int b = 0; b < 2; b++) {
        uint2 first = ((const uint2*)tile.codes(half, g, b))[low],
              second = ((const uint2*)tile.codes(half, g, 2 + b))[low];
        a[0][2 * b] = __byte_perm(first.x, second.x, high ? 0x7632 : 0x5410);
        a[0][2 * b + 1] = __byte_perm(first.y, second.y, high ? 0x7632 : 0x5410);
      }
      u32 bytes = __byte_perm(stored(low), stored(2 + low), high ? 0x7351 : 0x6240);
      u32 swapped = (bytes >> 12 ^ bytes) & 0x0000f0f0;
      positions = bytes ^ swapped ^ swapped << 12;
    }
  }

  static __device__ float output_scale(const Operands& op, int n) {
    return WIDE ? 1 : __ldg(static_cast<const float*>(op.scales) + n);
  }
};
