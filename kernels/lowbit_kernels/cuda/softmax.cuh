// Attention of one query, whose softmax is brought up to date as keys arrive.
//
// A head has DIM values, and is stored padded with zeros to whole 16-byte vectors.
#pragma once
#include "vectors.cuh"

constexpr float NO_SCORE = -1e30f;  // finite, so that differences of it are too

// Each run of LANES lanes attends to tokens of its own, and a lane holds one vector of the head.
// A part is what some tokens give: a weighted sum of values, its largest score, and the sum of its weights.
template <class T, int DIM>
struct Attending {
  static constexpr int VECTORS = (DIM + 7) / 8, PADDED = VECTORS * 8, PART = PADDED + 2;
  static constexpr int LANES = VECTORS <= 8 ? 8 : VECTORS <= 16 ? 16 : 32;
  float query[8], sum[8] = {}, largest = NO_SCORE, total = 0, scale;

  static __device__ int lane() { return threadIdx.x % LANES; }
  static __device__ int vector() { return min(lane(), VECTORS - 1); }

  __device__ Attending(const uint4* rotated, float scale) : scale(scale) {
    unpack_eight<T>(query, lane() < VECTORS ? rotated[lane()] : uint4{});
  }

  // The whole warp calls this.
  __device__ float score(uint4 packed, bool counts = true) const {
    float key[8], score = 0;
    unpack_eight<T>(key, packed);
#pragma unroll
    for (int j = 0; j < 8; j++) score += query[j] * key[j];
    score = sum_lanes<LANES>(score) * scale;
    return counts ? score : 2 * NO_SCORE;
  }

  __device__ void begin_with(float score, uint4 value) {
    largest = score, total = 1;
    unpack_eight<T>(sum, value);
  }

  __device__ void rescale(float top) {
    const float fade = __expf(largest - top);
    largest = top, total *= fade;
#pragma unroll
    for (int j = 0; j < 8; j++) sum[j] *= fade;
  }

  template <int TOKENS>
  __device__ void add(const float (&scores)[TOKENS], const uint4 (&values)[TOKENS]) {
    float top = largest;
#pragma unroll
    for (int u = 0; u < TOKENS; u++) top = fmaxf(top, scores[u]);
    rescale(top);
#pragma unroll
    for (int u = 0; u < TOKENS; u++) {
      float value[8];
      const float weight = __expf(scores[u] - top);
      unpack_eight<T>(value, values[u]);
      total += weight;
#pragma unroll
      for (int j = 0; j < 8; j++) sum[j] += weight * value[j];
    }
  }

  // Afterwards each run of lanes holds the whole warp's part.
  __device__ void merge_in_warp() {
#pragma unroll
    for (int offset = LANES; offset < 32; offset *= 2) {
      rescale(fmaxf(largest, __shfl_xor_sync(~0u, largest, offset)));
      total += __shfl_xor_sync(~0u, total, offset);
#pragma unroll
      for (int j = 0; j < 8; j++) sum[j] += __shfl_xor_sync(~0u, sum[j], offset);
    }
  }

  __device__ void write(float* part) const {
    if (lane() < VECTORS)
#pragma unroll
      for (int j = 0; j < 8; j++) part[lane() * 8 + j] = sum[j];
    if (lane() == 0) part[PADDED] = largest, part[PADDED + 1] = total;
  }
};

// Several parts as one. Thread d holds value d of its sum.
template <int PADDED>
struct Merged {
  float sum, largest, total;

  __device__ void merge(const float* part, int count) {
    largest = NO_SCORE, total = sum = 0;
#pragma unroll 8
    for (int p = 0; p < count; p++) largest = fmaxf(largest, part[p * (PADDED + 2) + PADDED]);
#pragma unroll 8
    for (int p = 0; p < count; p++, part += PADDED + 2) {
      const float fade = __expf(part[PADDED] - largest);
      total += fade * part[PADDED + 1], sum += fade * part[threadIdx.x];
    }
  }

  template <class Float>
  __device__ void write(Float* part) const {
    part[threadIdx.x] = sum;
    if (threadIdx.x > 0) return;
    part[PADDED] = largest;
    part[PADDED + 1] = total;
  }
};
