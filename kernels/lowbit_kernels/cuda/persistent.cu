// All the decoder blocks of a model for one token, in one launch, on Hopper. The twin is in persistent.py.
//
// Each of a decoder block's five stages needs the whole result of the one before it, and separate launches leave the
// memory idle while they wait. Here each multiprocessor has one block of threads. Its last warp copies that block's
// share of all the weights and cached tokens into a ring, in the order of their use, and never waits for a result.
#include "pointwise.cuh"
#include "ring.cuh"
#include "rotary.cuh"
#include "softmax.cuh"
#include "w2a8.cu"
#include "weight_only.cu"

struct Weights {
  const uint4* gain;  // of the norm before the product, or null
  const u8 *codes, *scales, *extra;
  const void* bias;
};

struct DecoderBlock {
  Weights qkv, out, up, down;
  const u16 *q_gain, *k_gain;  // or null
  u8* cache;                   // [pages, kv_heads, page_size, key and value]
  long long window;
};

template <int LAYERS>
struct Step {
  const u16 *x, *cos, *sin;
  const long long *position, *start, *place;  // place: the token's slot in the cache, or negative in a dummy run
  const int* table;                           // of pages, or null if there is one
  void* rows;
  long long page_stride, head_stride;  // in bytes
  int page_size;
  float eps, scale;
  DecoderBlock blocks[LAYERS];
};

struct Range {
  int first, end;
};

__device__ constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }
__device__ constexpr int larger(int a, int b) { return a > b ? a : b; }

// A product of PARTS x N outputs. With two parts, the first gates the second. A piece is a run of one tile's steps.
template <class Codec, int PARTS_, int N_, int K, int GRID>
struct Shape {
  static constexpr int PARTS = PARTS_, N = N_, VECTORS = K / 8;
  static constexpr int TILES = N / TILE_ROWS, STEPS = divide_up(K, STEP_COLUMNS);
  static constexpr int STEP_BYTES = Codec::CODE_BYTES + Codec::SCALE_BYTES + Codec::EXTRA_BYTES;
  static constexpr int PIECES = divide_up(STEPS, PIECE_BYTES / STEP_BYTES), LONGEST = divide_up(STEPS, PIECES);
  static constexpr int SHORTEST = STEPS - (PIECES - 1) * LONGEST, MOST_PIECES = PARTS * divide_up(TILES, GRID) * PIECES;
  static constexpr int SCALES_AT = LONGEST * Codec::CODE_BYTES, EXTRA_AT = SCALES_AT + LONGEST * Codec::SCALE_BYTES;
  static_assert(SHORTEST > 0 && divide_up(TILES, GRID) * TILE_ROWS <= CONSUMERS);

  static __device__ Range tiles() { return {int(TILES * blockIdx.x / GRID), int(TILES * (blockIdx.x + 1) / GRID)}; }
  static __device__ int steps(int piece) { return piece == PIECES - 1 ? SHORTEST : LONGEST; }
};

// SPLITS blocks share a head's tokens.
template <class T, class Codec, Activation GATE, int HIDDEN, int INNER, int HEADS, int KV_HEADS, int DIM, int GRID,
          int SPLITS, int SHARED_BYTES>
struct Decoder {
  using Input = typename Codec::Input;
  using Sum = typename Codec::Sum;
  using Head = Attending<T, DIM>;
  using QKV = Shape<Codec, 1, (HEADS + 2 * KV_HEADS) * DIM, HIDDEN, GRID>;
  using Out = Shape<Codec, 1, HIDDEN, HEADS * DIM, GRID>;
  using Up = Shape<Codec, 2, INNER, HIDDEN, GRID>;
  using Down = Shape<Codec, 1, HIDDEN, INNER, GRID>;
  static constexpr int TOKEN_BYTES = 4 * Head::PADDED, TOKENS = PIECE_BYTES / larger(TOKEN_BYTES, 208);  // in a piece
  static constexpr int STEP_VECTORS = STEP_COLUMNS * sizeof(typename Input::Stored) / 16;

  static constexpr int IN_FLIGHT = same<Codec, W2A8> ? 2 : 3;  // ternary weights are few, so the waits matter more

  // What the blocks tell each other within one decoder block. `output` and `attended` are the residual stream.
  struct alignas(128) Rows {
    u16 output[HIDDEN], attended[HIDDEN], gated[INNER], mixed[HEADS * DIM], qkv[QKV::N];
    float parts[HEADS][SPLITS][Head::PART];
  };

  struct Work {
    uint4 x[larger(larger(QKV::STEPS, Out::STEPS), Down::STEPS) * STEP_VECTORS];
    union {
      Sum sums[larger(larger(QKV::MOST_PIECES, Out::MOST_PIECES), larger(Up::MOST_PIECES, Down::MOST_PIECES))]
              [TEAM_WARPS][TILE_ROWS];
      float parts[CONSUMERS / 32 + SPLITS][Head::PART];  // those of this block's warps, and then of the head's blocks
    };
    uint4 newest[3][Head::VECTORS];  // the query, the key and the value
    u16 unrotated[3][DIM], cos[DIM / 2], sin[DIM / 2];
    float of_warp[CONSUMERS / 32];
  };

  struct Shared : Work {
    Ring<(SHARED_BYTES - sizeof(Work) - 384) / (TEAMS * PIECE_BYTES) * TEAMS, IN_FLIGHT> ring;  // 384: its barriers
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES);

  Shared& shared;
  const int head = blockIdx.x / SPLITS, split = blockIdx.x % SPLITS, kv_head = head / (HEADS / KV_HEADS);
  u32 piece = 0;
  int position, start;

  template <int LAYERS>
  __device__ void run(const Step<LAYERS>& op) {
    shared.ring.init();
    if (const int i = threadIdx.x; i < DIM / 2) shared.cos[i] = op.cos[i], shared.sin[i] = op.sin[i];
    const long long place = *op.place;
    position = place < 0 ? 0 : *op.position, start = op.start ? *op.start : 0;
    __syncthreads();
    if (threadIdx.x >= CONSUMERS) return fetch_all(op);

    // The same thread gives the same output of both branches, so it keeps that entry of the residual stream.
    u16 residual = op.x[min(Out::tiles().first * TILE_ROWS + threadIdx.x, HIDDEN - 1)];
    auto added = [&](const u16 (&y)[1]) { return residual = T::fma(y[0], T::ONES, residual); };
    auto gated = [](const u16 (&y)[2]) { return u16(times<T>(y[1], T::write(activate<GATE>(T::read(y[0]))))); };
    const long long new_token = place / op.page_size * op.page_stride + place % op.page_size * TOKEN_BYTES;
    Rows* rows = static_cast<Rows*>(op.rows);
#pragma unroll 1
    for (int layer = 0; layer < LAYERS; layer++, rows++) {
      const DecoderBlock& block = op.blocks[layer];
      const u16* x = layer ? rows[-1].output : op.x;
      multiply<QKV>(block.qkv, x, op.eps, rows->qkv, [](const u16 (&y)[1]) { return y[0]; }, layer > 0);
      u8* slot = place < 0 ? nullptr : block.cache + kv_head * op.head_stride + new_token;
      if (head < HEADS) attend(block, *rows, op.eps, op.scale, (uint4*)slot);
      multiply<Out>(block.out, rows->mixed, op.eps, rows->attended, added);
      multiply<Up>(block.up, rows->attended, op.eps, rows->gated, gated);
      multiply<Down>(block.down, rows->gated, op.eps, rows->output, added);
    }
  }

  // This block's share of the earlier tokens that are neither padding nor past the window.
  __device__ Range tokens(const DecoderBlock& block) const {
    const int oldest = max(start, position + 1 - int(block.window));
    const int share = divide_up(max(position - oldest, 0), SPLITS), first = oldest + split * share;
    return {first, max(min(first + share, position), first)};
  }

  template <int LAYERS>
  __device__ void fetch_all(const Step<LAYERS>& op) {
#pragma unroll 1
    for (int layer = 0; layer < LAYERS; layer++) {
      const DecoderBlock& block = op.blocks[layer];
      if (blockIdx.x == GRID - 1 && threadIdx.x == CONSUMERS)
        prefetch(static_cast<Rows*>(op.rows) + layer, sizeof(Rows));
      fetch_weights<QKV>(block.qkv);
      if (head < HEADS) fetch_tokens(op, block);
      fetch_weights<Out>(block.out);
      fetch_weights<Up>(block.up);
      fetch_weights<Down>(block.down);
    }
  }

  template <class S>
  __device__ void fetch_weights(const Weights& w) {
    if (blockIdx.x == 0 && threadIdx.x == CONSUMERS) {  // what the other warps read for themselves
      if (w.gain) prefetch(w.gain, S::VECTORS * 16);
      if (w.bias) prefetch(w.bias, S::PARTS * S::N * 2);
      if (Codec::SCALE_BYTES == 0) prefetch(w.scales, S::PARTS * S::N * 4);
    }
    const Range tiles = S::tiles();
#pragma unroll 1
    for (int i = 0; i < (tiles.end - tiles.first) * S::PARTS * S::PIECES; i++, piece++) {
      const int tile = tiles.first + i / (S::PARTS * S::PIECES) + i / S::PIECES % S::PARTS * S::TILES;
      const size_t first = tile * S::STEPS + i % S::PIECES * S::LONGEST;
      const int steps = S::steps(i % S::PIECES);
      auto copy = [&](int at, const u8* from, int bytes) {
        if (bytes) shared.ring.copy(piece, at, from + first * bytes, steps * bytes);
      };
      shared.ring.claim(piece, steps * S::STEP_BYTES);
      copy(0, w.codes, Codec::CODE_BYTES);
      copy(S::SCALES_AT, w.scales, Codec::SCALE_BYTES);
      copy(S::EXTRA_AT, w.extra, Codec::EXTRA_BYTES);
    }
  }

  template <int LAYERS>
  __device__ void fetch_tokens(const Step<LAYERS>& op, const DecoderBlock& block) {
    const Range all = tokens(block);
    const u8* cache = block.cache + kv_head * op.head_stride;
    if (DIM % 8 == 0 && block.q_gain && blockIdx.x == 0 && threadIdx.x == CONSUMERS)
      prefetch(block.q_gain, 2 * DIM), prefetch(block.k_gain, 2 * DIM);
    int held = 0, held_from = -32;  // each lane holds an entry of the table
#pragma unroll 1
    for (int first = all.first; first < all.end; first += TOKENS, piece++) {
      const int end = min(first + TOKENS, all.end);
      shared.ring.claim(piece, (end - first) * TOKEN_BYTES);
      for (int token = first, stop; token < end; token = stop) {
        const int page = token / op.page_size, offset = token - page * op.page_size;
        if (op.table && page >= held_from + 32)
          held_from = page, held = op.table[min(page + int(threadIdx.x % 32), (all.end - 1) / op.page_size)];
        const u8* from = cache + __shfl_sync(~0u, held, page - held_from) * op.page_stride;
        stop = min(end, token + op.page_size - offset);
        shared.ring.copy(piece, (token - first) * TOKEN_BYTES, from + size_t(offset) * TOKEN_BYTES,
                         (stop - token) * TOKEN_BYTES);
      }
    }
  }

  // Waits for a row, and puts it in shared memory, normalised and rounded. Returns the scale of 8-bit codes.
  template <class S>
  __device__ float receive(const uint4* gain, const u16* row, float eps, bool waits) {
    constexpr int PADDED = S::STEPS * STEP_COLUMNS / 8, EACH = divide_up(PADDED, CONSUMERS);
    uint4 x[EACH], gains[EACH];
#pragma unroll
    for (int e = 0; e < EACH; e++)
      if (gain) gains[e] = stream(gain + min(threadIdx.x + e * CONSUMERS, S::VECTORS - 1));
    poll<CONSUMERS>(x, (const uint4*)row, S::VECTORS, waits);
    if (gain) normalise<T, CONSUMERS>(x, gains, {S::VECTORS, eps, 0}, shared.of_warp);
    const float scale = write_row<T, Input, CONSUMERS>(x, PADDED, shared.x);
    sync_threads<CONSUMERS>();
    return scale;
  }

  // `finish` turns the parts of one output into the entry of y.
  template <class S, class Finish>
  __device__ void multiply(const Weights& w, const u16* x, float eps, u16* y, Finish finish, bool waits = true) {
    const Range tiles = S::tiles();
    const int n = tiles.first * TILE_ROWS + threadIdx.x;
    const bool writes = n < tiles.end * TILE_ROWS;
    const Operands side = {nullptr, w.scales, nullptr, nullptr, nullptr, w.bias, nullptr, 1, S::PARTS * S::N};
    Factors<Codec, T> factors[S::PARTS] = {};
#pragma unroll
    for (int part = 0; part < S::PARTS; part++)
      if (writes) factors[part] = Factors<Codec, T>::fetch(side, 0, part * S::N + n, 0, false);
    factors[0].x_scale = receive<S>(w.gain, x, eps, waits);
    shared.ring.take(piece, (tiles.end - tiles.first) * S::PARTS * S::PIECES,
                     [&](int i, const u8* bytes) { multiply_piece<S>(i, bytes); });
    sync_threads<CONSUMERS>();
    if (!writes) return;
    u16 parts[S::PARTS];
#pragma unroll
    for (int part = 0; part < S::PARTS; part++) {
      const int first = (threadIdx.x / TILE_ROWS * S::PARTS + part) * S::PIECES;
      Sum sum = 0;
#pragma unroll
      for (int i = 0; i < S::PIECES * TEAM_WARPS; i++)
        sum += shared.sums[first + i / TEAM_WARPS][i % TEAM_WARPS][threadIdx.x % TILE_ROWS];
      parts[part] = factors[part].apply(sum, factors[0]);
    }
    static_cast<volatile u16*>(y)[n] = finish(parts);
  }

  template <class S>
  __device__ void multiply_piece(int i, const u8* bytes) {
    // Teams start on different warps, so that the odd steps fall to different schedulers.
    const int warp = (threadIdx.x / 32 + threadIdx.x / (32 * TEAM_WARPS)) % TEAM_WARPS, lane = threadIdx.x % 32;
    const int steps = S::steps(i % S::PIECES);
    Activations<1, STEP_VECTORS / 4, false, false> x = {{shared.x + i % S::PIECES * S::LONGEST * STEP_VECTORS}};
    Sum sums[2][1][1][4] = {};  // two chains of products, which wait for each other less than one would
#pragma unroll
    for (int round = 0; round * TEAM_WARPS < S::LONGEST; round++) {
      const int step = round * TEAM_WARPS + warp;
      if ((round + 1) * TEAM_WARPS > S::SHORTEST && step >= steps) break;
      const typename Codec::Tile tile[1] = {Codec::read(bytes + step * Codec::CODE_BYTES,
                                                        bytes + S::SCALES_AT + step * Codec::SCALE_BYTES,
                                                        bytes + S::EXTRA_AT + step * Codec::EXTRA_BYTES)};
      x.begin(step);
      Codec::multiply(sums[round % 2], tile, x);
    }
    // Every column of the result is the same. Lanes 4 g and 4 g + 1 write rows g and g + 8.
    const Sum low = sums[0][0][0][0] + sums[1][0][0][0], high = sums[0][0][0][2] + sums[1][0][0][2];
    if (lane % 4 < 2) shared.sums[i][warp][lane % 2 * 8 + lane / 4] = lane % 2 ? high : low;
  }

  // `slot` is where the new token's key and value go, or null.
  __device__ void attend(const DecoderBlock& block, Rows& rows, float eps, float scale, uint4* slot) {
    constexpr int RUNS = TEAM_WARPS * 32 / Head::LANES, EACH = divide_up(TOKENS, RUNS);
    const Range all = tokens(block);
    if (const int kind = threadIdx.x / 32; kind < 3) {
      const int from = kind ? HEADS + (kind - 1) * KV_HEADS + kv_head : head;
      poll_into<32, DIM>(shared.unrotated[kind], rows.qkv + from * DIM);
      __syncwarp();
      const u16* gain = kind == 0 ? block.q_gain : kind == 1 ? block.k_gain : nullptr;
      const Rotation rotation = {shared.cos, shared.sin, eps, 0};
      rotate<T, DIM>(shared.unrotated[kind], kind == 2, gain, rotation, (u16*)shared.newest[kind]);
    }
    sync_threads<CONSUMERS>();

    Head own(shared.newest[0], scale);
    if (split == 0 && threadIdx.x < 32) {
      const float score = own.score(shared.newest[1][Head::vector()]);
      if (threadIdx.x < Head::LANES) own.begin_with(score, shared.newest[2][Head::vector()]);
    }
    if (slot && split == 0 && head % (HEADS / KV_HEADS) == 0 && threadIdx.x < 2 * Head::VECTORS)
      slot[threadIdx.x] = shared.newest[1 + threadIdx.x / Head::VECTORS][threadIdx.x % Head::VECTORS];
    shared.ring.take(piece, divide_up(all.end - all.first, TOKENS), [&](int i, const u8* bytes) {
      const int count = min(all.end - all.first - i * TOKENS, TOKENS);
      float scores[EACH];
      uint4 values[EACH];
#pragma unroll
      for (int u = 0; u < EACH; u++) {
        const int token = u * RUNS + threadIdx.x / Head::LANES % RUNS;
        const uint4* key = (const uint4*)(bytes + min(token, count - 1) * TOKEN_BYTES) + Head::vector();
        scores[u] = own.score(key[0], token < count), values[u] = key[Head::VECTORS];
      }
      own.add(scores, values);
    });
    own.merge_in_warp();
    if (threadIdx.x % 32 < Head::LANES) own.write(shared.parts[threadIdx.x / 32]);
    sync_threads<CONSUMERS>();

    Merged<Head::PADDED> merged;
    if (threadIdx.x < Head::PADDED) {
      merged.merge(shared.parts[0], CONSUMERS / 32);
      merged.write(static_cast<volatile float*>(rows.parts[head][split]));
    }
    if (split > 0) return;
    poll_into<CONSUMERS, SPLITS * Head::PART>((u32*)shared.parts[CONSUMERS / 32], (const u32*)rows.parts[head]);
    sync_threads<CONSUMERS>();
    if (threadIdx.x >= DIM) return;
    merged.merge(shared.parts[CONSUMERS / 32], SPLITS);
    static_cast<volatile u16*>(rows.mixed)[head * DIM + threadIdx.x] = T::write(merged.sum / merged.total);
  }
};

// The launch is cooperative: blocks wait for each other, so all must run at once.
template <class Model, int LAYERS>
__global__ void __launch_bounds__(CONSUMERS + 32, 1) decode(const __grid_constant__ Step<LAYERS> op) {
  extern __shared__ __align__(128) u8 memory[];
  Model{*reinterpret_cast<typename Model::Shared*>(memory)}.run(op);
}
