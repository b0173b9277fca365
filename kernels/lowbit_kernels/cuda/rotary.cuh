// The norm and the rotary position of a query or a key.
#pragma once
#include "vectors.cuh"

struct Rotation {
  const u16 *cos, *sin;  // of one token; the first DIM / 2 are read
  float eps, offset;     // of the norm
};

// A warp writes one head, padded with zeros to whole vectors. A value is only copied, and `gain` may be null.
template <class T, int DIM>
__device__ void rotate(const u16* from, bool is_value, const u16* gain, const Rotation& op, u16* to) {
  constexpr int HALF = DIM / 2, PADDED = (DIM + 7) / 8 * 8, EACH = (PADDED / 2 + 31) / 32;
  const int lane = threadIdx.x % 32;
  float low[EACH], high[EACH], cos[EACH], sin[EACH], squares = 0;
  u16 gains[EACH][2];
#pragma unroll
  for (int e = 0; e < EACH; e++) {
    int i = min(lane + 32 * e, HALF - 1);
    low[e] = T::read(from[i]), high[e] = T::read(from[i + HALF]);
    cos[e] = T::read(op.cos[i]), sin[e] = T::read(op.sin[i]);
    gains[e][0] = gain ? gain[i] : 0, gains[e][1] = gain ? gain[i + HALF] : 0;
    if (lane + 32 * e < HALF) squares += low[e] * low[e] + high[e] * high[e];
  }
  float factor = gain ? rsqrtf(sum_lanes<32>(squares) / DIM + op.eps) : 1;
#pragma unroll
  for (int e = 0; e < EACH; e++) {
    int i = lane + 32 * e;
    if (i >= HALF) continue;
    float a = low[e], b = high[e];
    if (gain) {
      a = apply_gain<T>(a * factor, T::read(gains[e][0]), op.offset);
      b = apply_gain<T>(b * factor, T::read(gains[e][1]), op.offset);
    }
    to[i] = T::write(is_value ? a : a * cos[e] - b * sin[e]);
    to[i + HALF] = T::write(is_value ? b : b * cos[e] + a * sin[e]);
  }
  if (lane < PADDED - DIM) to[DIM + lane] = 0;
}
