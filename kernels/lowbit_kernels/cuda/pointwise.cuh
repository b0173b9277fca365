// The steps between a block's products. They round where transformers' modules do.
#pragma once
#include "rounding.cuh"
#include "vectors.cuh"

enum class Activation { none, silu, relu2, gelu_pytorch_tanh };

template <Activation KIND>
__device__ float activate(float x) {
  if constexpr (KIND == Activation::relu2) return x * fmaxf(x, 0);
  // GELU's (1 + tanh(z)) / 2 is the sigmoid of 2 z.
  const float logit = KIND == Activation::silu ? x : 1.5957691f * (x + 0.044715f * x * x * x);
  return __fdividef(x, 1 + __expf(-logit));
}

// Applies a function of two pairs to each of the four in a vector.
template <class Function>
__device__ uint4 by_pairs(uint4 a, uint4 b, Function f) {
  return {f(a.x, b.x), f(a.y, b.y), f(a.z, b.z), f(a.w, b.w)};
}

template <class T, Activation KIND>
__device__ uint4 apply_gate(uint4 values, uint4 gates) {
  return by_pairs(values, gates, [](u32 pair, u32 gate) {
    const float2 wide = T::widen(gate);
    return times<T>(pair, T::narrow(activate<KIND>(wide.x), activate<KIND>(wide.y)));
  });
}

struct Norm {
  int count;  // of vectors in a row
  float eps, offset;
};

struct Rows {
  const uint4 *x, *residual, *branch_gain, *gain;
  uint4* sum;
  int count;  // of vectors in a row of the result
  float eps, offset;

  __device__ operator Norm() const { return {count, eps, offset}; }
};

// The RMS norm of a row that the whole block holds. `of_warp` is shared memory that nothing else uses.
template <class T, int THREADS, int EACH>
__device__ void normalise(uint4 (&x)[EACH], const uint4 (&gains)[EACH], const Norm& op, float* of_warp) {
  const float share = __fdividef(0.125f, op.count);
  float2 squares = {0, 0};
#pragma unroll
  for (int i = 0; i < EACH * 4; i++) {
    const float2 wide = T::widen(word_of(x[i / 4], i % 4));
    squares.x += wide.x * wide.x, squares.y += wide.y * wide.y;
  }
  const float sum = sum_lanes<32>(squares.x + squares.y);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
  sync_threads<THREADS>();
  const float factor = rsqrtf(sum_lanes<THREADS / 32>(of_warp[threadIdx.x % (THREADS / 32)]) * share + op.eps);
  auto rounding_twice = [&](u32 pair, u32 gain) {
    const float2 wide = T::widen(pair);
    return times<T>(T::narrow(wide.x * factor, wide.y * factor), gain);
  };
  auto with_offset = [&](u32 pair, u32 gain) {
    const float2 wide = T::widen(pair), weight = T::widen(gain);
    return T::narrow(wide.x * factor * (op.offset + weight.x), wide.y * factor * (op.offset + weight.y));
  };
#pragma unroll
  for (int e = 0; e < EACH; e++) {
    if (threadIdx.x + e * THREADS >= op.count) break;
    x[e] = op.offset ? by_pairs(x[e], gains[e], with_offset) : by_pairs(x[e], gains[e], rounding_twice);
  }
}

// Writes the row that the block holds, rounded to 8 bits unless Code is T. Returns the scale of 8-bit codes.
template <class T, class Code, int THREADS, int EACH>
__device__ float write_row(const uint4 (&x)[EACH], int count, void* y) {
  float factor = 1, scale = 1;
  if constexpr (!same<Code, T>) {
    u32 pair = 0;
#pragma unroll
    for (int e = 0; e < EACH; e++) pair = larger_magnitudes(pair, x[e]);
    const float largest = floored(largest_in_block<T, THREADS>(pair));
    factor = Code::LARGEST / largest, scale = largest / Code::LARGEST;
  }
#pragma unroll
  for (int e = 0; e < EACH; e++) {
    const int i = threadIdx.x + e * THREADS;
    if (i >= count) break;
    if constexpr (same<Code, T>) static_cast<uint4*>(y)[i] = x[e];
    else static_cast<uint2*>(y)[i] = round_eight<T, Code>(x[e], factor);
  }
  return scale;
}

// Waits for the previous kernel, and does all that lies between two products: gate, the branch's own norm, residual,
// norm, and rounding to 8 bits unless Code is T. The block keeps row `index` in registers, EACH vectors to a thread,
// and writes it to `y`. Returns the scale of 8-bit codes.
template <class T, class Code, int THREADS, int EACH, Activation GATE, bool BRANCH_NORM, bool RESIDUAL>
__device__ float prepare_row(const Rows& op, int index, void* y, bool writes_sum) {
  constexpr bool GATED = GATE != Activation::none;
  __shared__ float of_warp[2][THREADS / 32];
  uint4 gains[EACH], branch_gains[EACH], x[EACH], gates[EACH], residual[EACH];
#pragma unroll
  for (int e = 0; e < EACH; e++) {
    const int i = min(threadIdx.x + e * THREADS, op.count - 1);
    gains[e] = stream(op.gain + i);
    if constexpr (BRANCH_NORM) branch_gains[e] = stream(op.branch_gain + i);
  }
  wait_for_previous_kernel();
  const size_t row = size_t(index) * op.count;
#pragma unroll
  for (int e = 0; e < EACH; e++) {
    const int i = threadIdx.x + e * THREADS;
    x[e] = i < op.count ? op.x[(GATED ? 2 * row + op.count : row) + i] : uint4{};
    if constexpr (GATED) gates[e] = i < op.count ? op.x[2 * row + i] : uint4{};
    if constexpr (RESIDUAL) residual[e] = i < op.count ? op.residual[row + i] : uint4{};
  }
  if constexpr (GATED) {
#pragma unroll
    for (int e = 0; e < EACH; e++)
      if (threadIdx.x + e * THREADS < op.count) x[e] = apply_gate<T, GATE>(x[e], gates[e]);
  }
  if constexpr (BRANCH_NORM) normalise<T, THREADS>(x, branch_gains, op, of_warp[0]);
  if constexpr (RESIDUAL) {
#pragma unroll
    for (int e = 0; e < EACH; e++) {
      x[e] = by_pairs(x[e], residual[e], [](u32 a, u32 b) { return T::fma(a, T::ONES, b); });
      if (int i = threadIdx.x + e * THREADS; writes_sum && i < op.count) op.sum[row + i] = x[e];
    }
  }
  normalise<T, THREADS>(x, gains, op, of_warp[1]);
  return write_row<T, Code, THREADS>(x, op.count, y);
}
