// Eight 16-bit values at a time, and sums across lanes.
#pragma once
#include "common.cuh"

template <class T>
__device__ float rounded(float value) {
  return T::read(T::write(value));
}

// A 16-bit float as an integer that orders as the floats do.
__device__ inline u32 in_order(u32 bits) { return bits ^ (bits & 0x8000 ? 0xffff : 0x8000); }

// A norm's last step. Gemma's gain is offset + weight, and it rounds once where Llama rounds twice.
template <class T>
__device__ float apply_gain(float value, float weight, float offset) {
  return rounded<T>((offset ? value : rounded<T>(value)) * (offset + weight));
}

template <class T>
__device__ void unpack_eight(float (&values)[8], uint4 packed) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    float2 pair = T::widen(word_of(packed, i));
    values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
  }
}

template <class T>
__device__ uint4 pack_eight(const float (&v)[8]) {
  return {T::narrow(v[0], v[1]), T::narrow(v[2], v[3]), T::narrow(v[4], v[5]), T::narrow(v[6], v[7])};
}

// Sums over each aligned run of LANES lanes.
template <int LANES>
__device__ float sum_lanes(float value) {
#pragma unroll
  for (int offset = LANES / 2; offset > 0; offset /= 2) value += __shfl_xor_sync(~0u, value, offset);
  return value;
}

// Multiplies SIZE values, VALUES in each of a run of lanes, by Sylvester's Hadamard matrix of ones and minus ones.
template <int SIZE = 128, int VALUES>
__device__ void hadamard(float (&v)[VALUES]) {
#pragma unroll
  for (int bit = 1; bit < VALUES; bit *= 2)
#pragma unroll
    for (int i = 0; i < VALUES; i++)
      if (i & bit) {
        const float low = v[i - bit];
        v[i - bit] = low + v[i], v[i] = low - v[i];
      }
#pragma unroll
  for (int bit = 1; bit < SIZE / VALUES; bit *= 2) {
    const float sign = threadIdx.x & bit ? -1 : 1;
#pragma unroll
    for (int i = 0; i < VALUES; i++) v[i] = v[i] * sign + __shfl_xor_sync(~0u, v[i], bit);
  }
}
