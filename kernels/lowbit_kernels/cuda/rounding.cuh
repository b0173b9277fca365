// Rounds 16-bit activations to int8 or FP8, one token at a time. The twin is in rounding.py.
#pragma once
#include "common.cuh"

template <class Code>
__device__ u32 round_four(float2 a, float2 b, float factor) {
  float v[4] = {a.x, a.y, b.x, b.y};
#pragma unroll
  for (int i = 0; i < 4; i++) v[i] = __fmul_rn(v[i], factor);
  if constexpr (same<Code, FP8>) {
    u16 low, high;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0,%1,%2;" : "=h"(low) : "f"(v[1]), "f"(v[0]));
    asm("cvt.rn.satfinite.e4m3x2.f32 %0,%1,%2;" : "=h"(high) : "f"(v[3]), "f"(v[2]));
    return low | u32(high) << 16;
  } else {
    u32 bits[4];
#pragma unroll
    for (int i = 0; i < 4; i++)  // adding 1.5 * 2^23 leaves the integer in the low byte, faster than cvt
      bits[i] = __float_as_uint(__fadd_rn(fminf(fmaxf(v[i], -128), 127), 12582912));
    return __byte_perm(__byte_perm(bits[0], bits[1], 0x40), __byte_perm(bits[2], bits[3], 0x40), 0x5410);
  }
}

template <class In, class Code>
__device__ uint2 round_eight(uint4 v, float factor) {
  return {round_four<Code>(In::widen(v.x), In::widen(v.y), factor),
          round_four<Code>(In::widen(v.z), In::widen(v.w), factor)};
}

// Without their signs, floats order as integers do.
__device__ inline u32 larger_magnitudes(u32 pair, uint4 v) {
#pragma unroll
  for (int i = 0; i < 4; i++) pair = __vmaxu2(pair, word_of(v, i) & 0x7fff7fff);
  return pair;
}

// The largest of the whole block's pairs of magnitudes. Every thread gets it.
template <class In, int THREADS>
__device__ float largest_in_block(u32 pair) {
  __shared__ u32 of_warp[THREADS / 32];
  const u32 own = __reduce_max_sync(~0u, max(pair & 0xffff, pair >> 16));
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = own;
  sync_threads<THREADS>();
  return In::read(__reduce_max_sync(~0u, of_warp[threadIdx.x % (THREADS / 32)]));
}

// Keeps a scale above zero. Unlike fmaxf, it passes a NaN on.
__device__ inline float floored(float largest) { return largest < 1e-5f ? 1e-5f : largest; }

// The largest magnitude in a row of `count` vectors.
template <class In, int THREADS>
__device__ float largest_magnitude(const uint4* row, int count) {
  constexpr int IN_FLIGHT = 4;
  u32 pair = 0;
  for (int first = threadIdx.x; first < count; first += IN_FLIGHT * THREADS) {
    uint4 v[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) v[i] = row[min(first + i * THREADS, count - 1)];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) pair = larger_magnitudes(pair, v[i]);
  }
  return largest_in_block<In, THREADS>(pair);
}

// Writes share `part` of `parts` of the row's codes, and returns their scale: *fixed_scale, if that is given.
template <class In, class Code, int THREADS>
__device__ float round_row(const uint4* row, uint2* codes, int count, const float* fixed_scale, int part, int parts) {
  int i = part * THREADS + threadIdx.x;
  uint4 v = row[min(i, count - 1)];  // in flight while the scale is found
  float scale, factor;
  if (fixed_scale) {
    scale = *fixed_scale, factor = 1 / scale;
  } else {
    const float largest = floored(largest_magnitude<In, THREADS>(row, count));
    scale = largest / Code::LARGEST, factor = Code::LARGEST / largest;
  }
  for (; i < count; i += parts * THREADS) {
    uint4 next = i + parts * THREADS < count ? row[i + parts * THREADS] : v;
    codes[i] = round_eight<In, Code>(v, factor);
    v = next;
  }
  return scale;
}

// Few rows leave most of the GPU idle, so several blocks may share one. Each finds the scale for itself.
template <class In, class Code, int THREADS>
__global__ void __launch_bounds__(THREADS)
    round_rows(const uint4* x, const float* fixed_scale, uint2* codes, float* scales, int K) {
  release_next_kernel();
  wait_for_previous_kernel();
  size_t start = size_t(blockIdx.x) * (K / 8);
  float scale = round_row<In, Code, THREADS>(x + start, codes + start, K / 8, fixed_scale, blockIdx.y, gridDim.y);
  if (threadIdx.x == 0 && blockIdx.y == 0) scales[blockIdx.x] = scale;
}
