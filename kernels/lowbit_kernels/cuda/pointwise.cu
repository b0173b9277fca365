// The steps between a block's products, in launches of their own. The twins are in pointwise.py.
#include "pointwise.cuh"

// Each row of x is a gate of `count` vectors, and then what it gates.
template <class T, int THREADS, Activation KIND>
__global__ void __launch_bounds__(THREADS) gated(const uint4* x, uint4* y, int count) {
  release_next_kernel();
  wait_for_previous_kernel();
  size_t row = size_t(blockIdx.x) * count;
  int i = blockIdx.y * THREADS + threadIdx.x;
  if (i >= count) return;
  y[row + i] = apply_gate<T, KIND>(x[2 * row + count + i], x[2 * row + i]);
}

// A block takes one row.
template <class T, class Code, int THREADS, int EACH, Activation GATE, bool BRANCH_NORM, bool RESIDUAL>
__global__ void __launch_bounds__(THREADS) rms_norm(const Rows op, typename Code::Stored* y, float* scales) {
  release_next_kernel();
  y += size_t(blockIdx.x) * op.count * 8;
  const float scale = prepare_row<T, Code, THREADS, EACH, GATE, BRANCH_NORM, RESIDUAL>(op, blockIdx.x, y, true);
  if (!same<Code, T> && threadIdx.x == 0) scales[blockIdx.x] = scale;
}
