// The Hadamard rotations around trellis codes: of the inputs, of the outputs, or of the weights themselves.
#include "trellis.cu"

// Writes (x * suh) H for each part, in the order in which a kernel's lanes hold the weights' columns. That order only
// permutes the bits of a column's index, which H does not mind. The blocks of a row each find its scale for themselves.
// x is [M / share, width], suh [experts, parts, K] with its largest value below 2^16, and `rotated` [parts, M, K].
template <class T, int THREADS, bool TILED>
__global__ void __launch_bounds__(THREADS, 2)
    rotate_inputs(const u32* x, const u32* suh, uint4* rotated, float* scales, int width, int K, int share,
                  const Owners owners) {
  __shared__ u32 largest_of[THREADS / 32];
  const int lane = threadIdx.x % 16, first_pair = lane / 8 * 32 + lane / 4 % 2 * 4 + lane % 4 * (TILED ? 1 : 8);
  const int vectors = K / 8;
  u32 inputs[4], gains[4];
  auto load = [&](u32 (&pairs)[4], const u32* row, int vector, int end) {
    const int first = vector / 16 * 64 + first_pair;
    if constexpr (TILED) {
#pragma unroll
      for (int i = 0; i < 4; i++) pairs[i] = first + i * 8 < end ? row[first + i * 8] : 0;
    } else {
      const uint4 v = first < end ? *(const uint4*)(row + first) : uint4{};
      pairs[0] = v.x, pairs[1] = v.y, pairs[2] = v.z, pairs[3] = v.w;
    }
  };
  int at = blockIdx.y * THREADS + threadIdx.x;
  if (owners.experts) wait_for_previous_kernel();  // so that the routes are settled for all later kernels
  release_next_kernel();
  suh += size_t(owners.of(blockIdx.x) * gridDim.z + blockIdx.z) * (K / 2);
  rotated += size_t(blockIdx.z * gridDim.x + blockIdx.x) * vectors;
  load(gains, suh, at, K / 2);
  wait_for_previous_kernel();
  x += size_t(blockIdx.x / share) * (width / 2);
  load(inputs, x, at, width / 2);

  u32 largest = 0;  // only its exponent counts, so the low halves may stay
#pragma unroll 1
  for (int first = threadIdx.x; first < width / 8; first += 4 * THREADS) {
    uint4 v[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
      v[i] = first + i * THREADS < width / 8 ? ((const uint4*)x)[first + i * THREADS] : uint4{};
#pragma unroll
    for (int e = 0; e < 16; e++)
      largest = max(largest, max(word_of(v[e / 4], e % 4) << 1, word_of(v[e / 4], e % 4) << 17));
  }
  largest = __reduce_max_sync(~0u, largest);
  if (threadIdx.x % 32 == 0) largest_of[threadIdx.x / 32] = largest;
  __syncthreads();
  largest = __reduce_max_sync(~0u, largest_of[threadIdx.x % (THREADS / 32)]);
  const u32 exponent = min(max(__float_as_uint(T::read(largest >> 17)) >> 23, 1), 253);
  const float inverse = __uint_as_float(254 - exponent << 23);
  if (blockIdx.y + blockIdx.z == 0 && threadIdx.x == 0) scales[blockIdx.x] = __uint_as_float(exponent << 23);

  while (at - threadIdx.x % 32 < vectors) {
    float v[8];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float2 input = T::widen(inputs[i]), gain = FP16::widen(gains[i]);
      v[2 * i] = input.x * inverse * gain.x, v[2 * i + 1] = input.y * inverse * gain.y;
    }
    const int vector = at;
    at += gridDim.y * THREADS;
    load(gains, suh, at, K / 2), load(inputs, x, at, width / 2);
    hadamard(v);
#pragma unroll
    for (int e = 0; e < 8; e++) v[e] *= 0x1p-9f;  // 128 values below 2^17 now add up to less than 2^15
    if (vector < vectors) rotated[vector] = pack_eight<FP16>(v);
  }
}

// y = sums H * svh * x_scales + bias, for y [M, N]. `sums` is [SPLITS, M, N], to be added up. x_scales may be null.
// svh and the bias are [experts, N]. The routes are settled.
template <class T, int THREADS, int SPLITS>
__global__ void __launch_bounds__(THREADS, 1)
    rotate_outputs(const float4* sums, const float4* svh, const float* x_scales, const u16* bias, uint2* y, int N,
                   const Owners owners) {
  const int quad = blockIdx.y * THREADS + threadIdx.x;
  release_next_kernel();
  if (quad * 4 >= N) return wait_for_previous_kernel();
  const u32 own = owners.of(blockIdx.x) * (N / 4) + quad;
  const uint4 gains = stream((const uint4*)svh + own);
  wait_for_previous_kernel();
  const size_t at = size_t(blockIdx.x) * (N / 4) + quad;
  float4 shares[SPLITS];
#pragma unroll
  for (int split = 0; split < SPLITS; split++) shares[split] = sums[at + split * gridDim.x * (N / 4)];
  const float scale = x_scales ? x_scales[blockIdx.x] : 1;
  float v[4] = {}, biases[4];
#pragma unroll
  for (int e = 0; e < 4; e++) biases[e] = bias ? T::read(bias[own * 4 + e]) : 0;
  __syncwarp();  // or the compiler moves each load down to its use
#pragma unroll
  for (const float4& sum : shares) v[0] += sum.x, v[1] += sum.y, v[2] += sum.z, v[3] += sum.w;
  hadamard(v);
#pragma unroll
  for (int e = 0; e < 4; e++) v[e] = v[e] * __uint_as_float(word_of(gains, e)) * scale + biases[e];
  y[at] = {T::narrow(v[0], v[1]), T::narrow(v[2], v[3])};
}

// Writes the weights, with both rotations and scales, to y [N, K] for cuBLAS. A block takes a step of 8 tiles.
// H is H16, which tensor cores apply to both sides of each operand, times H8 across the operands and across the warps.
template <class Codec, class T>
__global__ void __launch_bounds__(256, 2) expand_rotated(const Operands op, const uint2* suh) {
  extern __shared__ float4 rows[][32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  auto swizzled_quad = [](int row, int quad) { return quad ^ (quad / 8 % 2 + row % 2 * 2); };
  const typename Codec::Tile w = Codec::load(op, blockIdx.y * 8 + warp, blockIdx.x);
  const int part = static_cast<const int*>(op.extra)[blockIdx.y];
  const uint2 gains = suh[(part * gridDim.x + blockIdx.x) * 32 + lane];
  const u32 signs = FP16::ONES ^ __popc(g & 2 * t) % 2 * 0x80008000 ^ g % 2 << 31;
  const u32 h16[4] = {signs, signs, signs, signs ^ 0x80008000};

  float v[8][8];  // [row half, column % 4][operand]
  const typename Codec::Run runs[2] = {{w, 0}, {w, 1}};
#pragma unroll
  for (int o = 0; o < 8; o++) {
    u32 a[4];
    runs[o / 4].unpack(a, o % 4);
    float once[2][4] = {};  // each product also transposes
#pragma unroll
    for (int i = 0; i < 2; i++) mma<FP16>(once[i], h16, a[i], a[i + 2]);
#pragma unroll
    for (int c = 0; c < 4; c += 2) {
      float twice[4] = {};
      u32 b[2] = {FP16::narrow(once[0][c], once[0][c + 1]), FP16::narrow(once[1][c], once[1][c + 1])};
      mma<FP16>(twice, h16, b[0], b[1]);
      if constexpr (same<T, FP16>) {  // what that rounding lost would show in this type
#pragma unroll
        for (int i = 0; i < 2; i++)
          b[i] = FP16::narrow(once[i][c] - FP16::widen(b[i]).x, once[i][c + 1] - FP16::widen(b[i]).y);
        mma<FP16>(twice, h16, b[0], b[1]);
      }
#pragma unroll
      for (int e = 0; e < 4; e++) v[e / 2 * 4 + c + e % 2][o] = twice[e];
    }
  }
#pragma unroll
  for (int i = 0; i < 8; i++) hadamard<8>(v[i]);
#pragma unroll
  for (int i = 0; i < 16; i++) {
    const int o = i % 8, first = i / 8 * 4, row = warp * TILE_ROWS + i / 8 * 8 + g;
    rows[row][swizzled_quad(row, o / 4 * 16 + t * 4 + o % 4)] = {v[first][o], v[first + 1][o], v[first + 2][o],
                                                                 v[first + 3][o]};
  }
  wait_for_previous_kernel();
  __syncthreads();

  const float2 s0 = FP16::widen(gains.x), s1 = FP16::widen(gains.y);
#pragma unroll
  for (int row = warp; row < warp + TILE_ROWS; row += 8) {
#pragma unroll
    for (int tile = 0; tile < 8; tile++) {
      const float4 quad = rows[tile * TILE_ROWS + row][swizzled_quad(row, lane)];
      v[0][tile] = quad.x * s0.x, v[1][tile] = quad.y * s0.y, v[2][tile] = quad.z * s1.x, v[3][tile] = quad.w * s1.y;
    }
#pragma unroll
    for (int e = 0; e < 4; e++) hadamard<8>(v[e]);
#pragma unroll
    for (int tile = 0; tile < 8; tile++) {
      const size_t n = blockIdx.y * 128 + tile * TILE_ROWS + row;
      const float gain = __ldg(static_cast<const float*>(op.scales) + n) * 0x1p-7f;
      static_cast<uint2*>(op.y)[(n * gridDim.x + blockIdx.x) * 32 + lane] = {
          T::narrow(v[0][tile] * gain, v[1][tile] * gain), T::narrow(v[2][tile] * gain, v[3][tile] * gain)};
    }
  }
}
