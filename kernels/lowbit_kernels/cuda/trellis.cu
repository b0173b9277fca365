// EXL3 trellis codes: y = (((x * suh) H) Q) H * svh + bias. trellis.py defines the format, and trellis_linear.py the
// order in which it is held here.
//
// The code books are float16, so the codec's product is too, whatever x is: rotate_inputs scales each row to fit.
// The tiled kernel rotates its own outputs. The others write float32 sums for rotate_outputs.
#include "unpacking.cuh"

// A code book turns two states into a pair of float16.
struct MUL1 {
  static constexpr u32 FACTOR = 0x83dcd12d;
  static constexpr float STEP = 887.f / 131072, START = -10.3828125f;  // in float16, 0x1eee and 0xc931
  static __device__ u32 sum(u32 state, u32 start) {
    asm("dp4a.u32.u32 %0,%1,0x01010101,%0;" : "+r"(start) : "r"(state * FACTOR));
    return start;
  }
  static __device__ u32 pair(u32 low, u32 high) {  // 0x6400 is 1024, from where float16 counts in ones
    return FP16::fma(sum(low, sum(high, 0x6400) * 65536 + 0x6400), 0x1eee1eee, 0xc931c931);
  }
};

template <u32 FACTOR, u32 OFFSET>
struct TwoHalves {
  static __device__ u32 pair(u32 low, u32 high) {
    low = splice(low * FACTOR + OFFSET, 0x8fff8fff, 0x3b603b60);
    high = splice(high * FACTOR + OFFSET, 0x8fff8fff, 0x3b603b60);
    return FP16::fma(__byte_perm(low, high, 0x5410), FP16::ONES, __byte_perm(low, high, 0x7632));
  }
};
using MCG = TwoHalves<0xcbac1fed, 0>;
using INST3 = TwoHalves<89226354, 64248484>;

// A lane holds two runs of 32 positions, in WORDS words: twice the bits for each weight. A run is rows g and g + 8 of
// one ring's 16 columns. Its first states begin in the run before it, which lies four lanes down.
template <class Book, int WORDS, bool TILED>
struct Trellis {
  using Input = FP16;
  using Sum = float;
  static constexpr bool ROUNDED = TILED, SPARSE = false;
  static constexpr float UNIT = 0x1p-2f;  // rotate_inputs' 2^-9, and 2^7 from two Hadamards that are not normalised
  static constexpr int CODE_BYTES = WORDS * 128, OPERANDS = 4, SCALE_BYTES = 0, EXTRA_BYTES = 0;

  struct Tile {
    u32 words[WORDS];
  };

  template <class Vector>
  static __device__ Vector read(const u8* tile, int offset) {
    return stream((const Vector*)(tile + offset));
  }
  template <class Vector>
  static __device__ Vector read(const Staged& tile, int offset) {
    return *(const Vector*)tile.code_byte(offset);
  }

  template <class Source>
  static __device__ Tile gather(const Source& tile) {
    const int lane = threadIdx.x % 32;
    Tile w;
#pragma unroll
    for (int i = 0; i + 4 <= WORDS; i += 4) {
      const uint4 v = read<uint4>(tile, i * 128 + lane * 16);
      w.words[i] = v.x, w.words[i + 1] = v.y, w.words[i + 2] = v.z, w.words[i + 3] = v.w;
    }
    if constexpr (WORDS & 2) {
      const uint2 v = read<uint2>(tile, WORDS / 4 * 512 + lane * 8);
      w.words[WORDS / 4 * 4] = v.x, w.words[WORDS / 4 * 4 + 1] = v.y;
    }
    if constexpr (WORDS & 1) w.words[WORDS - 1] = read<u32>(tile, (WORDS - 1) * 128 + lane * 4);
    return w;
  }

  static __device__ Tile load(const Operands& op, int tile, int step) {
    return gather((const u8*)op.codes + size_t(tile * op.steps() + step) * CODE_BYTES);
  }

  // Where in a run the pair starts that is register e of one of its four operands.
  static __device__ int position(int operand, int e) { return operand % 2 * 16 + e * 4 + operand / 2 * 2; }

  struct Run {
    u32 words[(WORDS + 1) / 2 + 2];  // after the end of the run before it, and before a spare word

    __device__ Run(const Tile& w, int run) {
      constexpr int OWN = (WORDS + 1) / 2;
#pragma unroll
      for (int i = 0; i < OWN; i++) {
        const int at = run * WORDS / 2 + i;
        const u32 next = w.words[min(at + 1, WORDS - 1)];
        words[i + 1] = run * WORDS % 2 ? __funnelshift_l(next, w.words[at], 16) : w.words[at];
      }
      words[0] = __shfl_sync(~0u, words[OWN] >> WORDS % 2 * 16, threadIdx.x - 4), words[OWN + 1] = 0;
    }

    // A state that lies in whole bytes of a word takes one instruction. So each shift serves up to three of them.
    __device__ u32 state(int p) const {
      const int end = (p + 1) * WORDS / 2;
      const int window_end = end % 8 == 0 && end % 32 != 8 ? (end + 31) / 32 * 32 : end + (2 - end / 8 % 3) * 8;
      const int word = window_end / 32, shift = window_end % 32, byte = (window_end - end) / 8;
      const u32 window = shift ? __funnelshift_l(words[word + 1], words[word], shift) : words[word];
      return __byte_perm(window, 0, 0x4410 + byte * 0x11);
    }

    __device__ void unpack(u32 (&a)[4], int operand) const {
#pragma unroll
      for (int e = 0; e < 4; e++) a[e] = Book::pair(state(position(operand, e)), state(position(operand, e) + 1));
    }
  };

  template <int TILES, int BATCH8, class X>
  static __device__ void multiply(float (&sums)[TILES][BATCH8][4], const Tile (&w)[TILES], const X& x) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      uint4 v[BATCH8][2];
#pragma unroll
      for (int i = 0; i < BATCH8 * 2; i++) v[i / 2][i % 2] = x.load(i / 2, 2 * r + i % 2);
#pragma unroll
      for (int i = 0; i < TILES; i++) {
        const Run run(w[i], r);
#pragma unroll
        for (int o = 0; o < OPERANDS; o++) {
          u32 a[4];
          run.unpack(a, o);
#pragma unroll
          for (int b = 0; b < BATCH8; b++)
            mma<FP16>(sums[i][b], a, word_of(v[b][o / 2], o % 2 * 2), word_of(v[b][o / 2], o % 2 * 2 + 1));
        }
      }
    }
  }

  static __device__ int side_entry(int) { return 0; }

  static __device__ void prepare(u32 (&a)[OPERANDS][4], u32&, const Staged& tile, int half) {
    const Run run(gather(tile), half);
#pragma unroll
    for (int o = 0; o < OPERANDS; o++) run.unpack(a[o], o);
  }

  static __device__ float output_scale(const Operands& op, int n) {
    return TILED ? __ldg(static_cast<const float*>(op.scales) + n) : 1;
  }
};

template <class Book, int WORDS, bool TILED>
constexpr bool ROTATED<Trellis<Book, WORDS, TILED>> = true;

__device__ inline void mma(int (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The product for up to four rows of MUL1, where decoding takes most of the time. A value is affine in the sum of four
// bytes, so an 8-bit tensor core can do that sum: each byte meets the same input. The rotated inputs are rounded to
// 16-bit integers, with a scale for each step, and their high and low bytes are two columns of the product.
//
// A warp takes one step of TILES tiles, so it rotates just its own 128 inputs. A block adds up WARPS steps, and writes
// float32 sums to y [gridDim.x, M, N] for rotate_outputs. x is [M, width], and `scales` is suh.
// AHEAD: tiles whose weights a warp has in flight.
// EXPERTS: the codes are a stack, and block z takes the one row of choice z. x has a row for each choice or each token.
template <class T, int WORDS, int ROWS, int TILES, int WARPS, int RESIDENT, int AHEAD, bool EXPERTS>
__global__ void __launch_bounds__(WARPS * 32, RESIDENT) few_rows(const Operands op, int width) {
  using Codec = Trellis<MUL1, WORDS, false>;
  constexpr int WIDTH = TILES * TILE_ROWS;
  constexpr float LARGEST = 127 * 256, WHOLE = 0x1.8p23f;  // a sum with WHOLE has an integer in its low bits
  __shared__ uint4 bytes[WARPS][8][8 * ROWS + 2];          // + 2: no bank conflicts
  __shared__ float partial[WARPS][ROWS][WIDTH + 8];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int steps = op.K / STEP_COLUMNS, step = min(blockIdx.x * WARPS + warp, steps - 1);

  u32 first_tile = blockIdx.y * TILES;
  const uint2* x = (const uint2*)op.x;
  float* y = static_cast<float*>(op.y) + size_t(blockIdx.x * ROWS) * op.N;
  if constexpr (EXPERTS) {
    if (!op.routes.settled) wait_for_previous_kernel();
    const unsigned long long choice = __ldcg(op.routes.choices + blockIdx.z);
    if (choice >= op.routes.experts) return wait_for_previous_kernel();
    first_tile += choice * op.tiles();
    x += size_t(blockIdx.z / (gridDim.z / op.M)) * (width / 4);
    y = static_cast<float*>(op.y) + size_t(blockIdx.x * gridDim.z + blockIdx.z) * op.N;
  }

  const u8* codes = (const u8*)op.codes + size_t(first_tile * steps + step) * Codec::CODE_BYTES;
  const u32 pitch = steps * Codec::CODE_BYTES;
  const int part = static_cast<const int*>(op.extra)[first_tile / 8];
  typename Codec::Tile weights[TILES];
#pragma unroll
  for (int i = 0; i < AHEAD; i++) weights[i] = Codec::gather(codes + i * pitch);
  const uint2 gains = stream(static_cast<const uint2*>(op.scales) + (part * steps + step) * 32 + lane);
  wait_for_previous_kernel();
  release_next_kernel();

  uint2 inputs[ROWS];
  const int quad = (blockIdx.x * WARPS + warp) * 32 + lane;  // past the last step, x is zero
#pragma unroll
  for (int row = 0; row < ROWS; row++)
    inputs[row] = quad * 4 < width ? x[row * (width / 4) + quad] : uint2{};
  float scale, offset;  // of row t
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    const float2 x0 = T::widen(inputs[row].x), x1 = T::widen(inputs[row].y);
    const float2 s0 = FP16::widen(gains.x), s1 = FP16::widen(gains.y);
    float v[4] = {x0.x * s0.x, x0.y * s0.y, x1.x * s1.x, x1.y * s1.y};
    hadamard(v);
    u32 bits = 16 << 23;  // at least 2^-111, so that its inverse is finite
#pragma unroll
    for (int e = 0; e < 4; e++) bits = max(bits, __float_as_uint(v[e]) & 0x7fffffff);
    const float largest = __uint_as_float(__reduce_max_sync(~0u, bits)), inverse = __fdividef(LARGEST, largest);
    u32 high[4], low[4], total = 0;
#pragma unroll
    for (int e = 0; e < 4; e++) {
      const u32 whole = __float_as_uint(v[e] * inverse + WHOLE);
      total += whole - __float_as_uint(WHOLE);
      high[e] = __byte_perm(whole + 128, 0, 0x1111), low[e] = __byte_perm(whole, 0, 0);  // both are signed
    }
    uint4* to = &bytes[warp][lane / 16 * 4 + t][row * 8 + g % 4];
    to[0] = {high[0], high[1], high[2], high[3]}, to[4] = {low[0], low[1], low[2], low[3]};
    const float unit = largest * (1 / LARGEST / 128), sum = int(__reduce_add_sync(~0u, total));
    if (row == 0 || row == t) scale = unit * MUL1::STEP, offset = unit * (MUL1::START + 1024 * MUL1::STEP) * sum;
  }
  __syncwarp();

#pragma unroll
  for (int i = 0; i < TILES; i++) {
    if (i + AHEAD < TILES) weights[i + AHEAD] = Codec::gather(codes + (i + AHEAD) * pitch);
    int sums[2][4] = {};
    const typename Codec::Run runs[2] = {{weights[i], 0}, {weights[i], 1}};
#pragma unroll
    for (int o = 0; o < 4; o++)
#pragma unroll
      for (int r = 0; r < 2; r++) {
        const uint4 b = bytes[warp][r * 4 + o][lane % (8 * ROWS)];
#pragma unroll
        for (int j = 0; j < 2; j++) {
          u32 a[4];
#pragma unroll
          for (int e = 0; e < 4; e++) a[e] = runs[r].state(Codec::position(o, 2 * j + e % 2) + e / 2) * MUL1::FACTOR;
          mma(sums[r], a, word_of(b, 2 * j), word_of(b, 2 * j + 1));
        }
      }
#pragma unroll
    for (int e = 0; e < 4; e += 2) {
      const float sum = (sums[0][e] + sums[1][e]) * 256.f + (sums[0][e + 1] + sums[1][e + 1]);
      if (t < ROWS) partial[warp][t][i * TILE_ROWS + e * 4 + g] = sum * scale + offset;
    }
  }
  __syncthreads();
  for (int out = threadIdx.x; out < ROWS * WIDTH; out += WARPS * 32) {
    float sum = 0;
#pragma unroll
    for (int w = 0; w < WARPS; w++) sum += partial[w][out / WIDTH][out % WIDTH];
    y[out / WIDTH * op.N + blockIdx.y * WIDTH + out % WIDTH] = sum;
  }
}
