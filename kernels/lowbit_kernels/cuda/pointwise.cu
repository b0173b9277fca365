// The steps between a block's products, one launch each. They round where transformers' modules do.
#include "vectors.cuh"

// A block takes one row of `count` vectors, and keeps it in registers, EACH vectors to a thread.
template <class T, int THREADS, int EACH>
__global__ void __launch_bounds__(THREADS)
    rms_norm(const uint4* x, const uint4* weight, uint4* y, int count, float eps) {
  release_next_kernel();
  uint4 gains[EACH];
#pragma unroll
  for (int e = 0; e < EACH; e++) gains[e] = weight[min(threadIdx.x + e * THREADS, count - 1)];
  wait_for_previous_kernel();
  size_t row = size_t(blockIdx.x) * count;
  float values[EACH][8], squares = 0;
#pragma unroll
  for (int e = 0; e < EACH; e++) {
    int i = threadIdx.x + e * THREADS;
    unpack_eight<T>(values[e], i < count ? x[row + i] : uint4{});
#pragma unroll
    for (int j = 0; j < 8; j++) squares += values[e][j] * values[e][j];
  }
  __shared__ float of_warp[THREADS / 32];
  squares = sum_lanes<32>(squares);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = squares;
  __syncthreads();
  float factor = rsqrtf(sum_lanes<THREADS / 32>(of_warp[threadIdx.x % (THREADS / 32)]) / (8 * count) + eps);
#pragma unroll
  for (int e = 0; e < EACH; e++) {
    float gain[8];
    unpack_eight<T>(gain, gains[e]);
#pragma unroll
    for (int j = 0; j < 8; j++) values[e][j] = rounded<T>(values[e][j] * factor) * gain[j];
    if (int i = threadIdx.x + e * THREADS; i < count) y[row + i] = pack_eight<T>(values[e]);
  }
}

enum class Activation { silu, relu2, gelu_pytorch_tanh };

template <Activation KIND>
__device__ float activate(float x) {
  if constexpr (KIND == Activation::relu2) return x * fmaxf(x, 0);
  // GELU's (1 + tanh(z)) / 2 is the sigmoid of 2 z.
  const float logit = KIND == Activation::silu ? x : 1.5957691f * (x + 0.044715f * x * x * x);
  return __fdividef(x, 1 + __expf(-logit));
}

// Each row of x is a gate of `count` vectors, and then what it gates.
template <class T, int THREADS, Activation KIND>
__global__ void __launch_bounds__(THREADS) gated(const uint4* x, uint4* y, int count) {
  release_next_kernel();
  wait_for_previous_kernel();
  size_t row = size_t(blockIdx.x) * count;
  int i = blockIdx.y * THREADS + threadIdx.x;
  if (i >= count) return;
  float gate[8], up[8];
  unpack_eight<T>(gate, x[2 * row + i]);
  unpack_eight<T>(up, x[2 * row + count + i]);
#pragma unroll
  for (int j = 0; j < 8; j++) up[j] *= rounded<T>(activate<KIND>(gate[j]));
  y[row + i] = pack_eight<T>(up);
}
