// Rounding with error feedback. feedback.py describes the tensors. A thread takes one row of the weights.
#include "common.cuh"

template <int THREADS, int MOST_COLUMNS>
__global__ void __launch_bounds__(THREADS)
    round_in_turn(float* values, const float* grid, const float* factor, float* errors, const float* table,
                  int columns, int N) {
  __shared__ float earlier[MOST_COLUMNS][THREADS];
  wait_for_previous_kernel();
  const size_t n = blockIdx.x * THREADS + threadIdx.x, plane = size_t(columns) * N;
  if (n >= N) return;
  for (size_t i = 0, at = n; i < columns; i++, at += N) {
    float value = values[at], step = grid[at], least = grid[plane + at], most = grid[2 * plane + at];
#pragma unroll 8
    for (int j = 0; j < i; j++) value -= earlier[j][threadIdx.x] * factor[j * columns + i];
    float code = fminf(fmaxf(value / step, least), most);
    float rounded = (table ? table[int((code - least) * 2)] : rintf(code)) * step;
    values[at] = rounded;
    errors[at] = earlier[i][threadIdx.x] = (value - rounded) / factor[i * columns + i];
  }
}
