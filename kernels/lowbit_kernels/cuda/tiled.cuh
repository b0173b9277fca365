// y = x W^T + bias on Hopper, for batches at which x is too large to reread from L1 for every tile.
//
// One thread copies W and x into a ring of stages in shared memory, a step of 128 columns each. The other
// warps unpack W into registers and feed it to wgmma, which reads x from the stage. A block owns
// GROUPS x TILES x 64 outputs of BATCH rows. Where that leaves too few blocks, a cluster of them splits K,
// and adds up its sums in a fixed order through each other's shared memory.
//
// The weights are the ones that product.cuh reads. A Codec adds:
//   SPARSE, OPERANDS          the kind of wgmma, and how many of them half a step takes
//   SCALE_BYTES, EXTRA_BYTES  of `scales` and `extra` for each tile and step
//   side_entry                the run of those bytes that a step uses
//   prepare                   half a step's operands, with the columns in their plain order
#pragma once
#include "hopper.cuh"
#include "product.cuh"
#include "vectors.cuh"

struct TensorMaps {
  TensorMap codes, scales, extra, x;
};

// One tile in a stage.
struct Staged {
  const u8 *stage, *scales, *extra;
  u32 first;  // of its codes, within the stage

  // Where a byte of its codes lies.
  __device__ const u8* code_byte(int offset) const { return stage + swizzled(first + offset); }

  // Where the vector lies that product.cuh gives to lane 4g + t.
  __device__ const u8* codes(int vector, int g, int t) const {
    return stage + first / 1024 * 1024 + vector / 2 * 1024 +
           swizzled(first % 1024 + vector % 2 * 512 + g * 64 + t * 16);
  }

  // Word i is word t of lane 4g + i's vector. That turns 16 adjacent bytes of x for each lane into plain order.
  __device__ uint4 transposed(int vector) const {
    uint4 v;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3},[%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(shared_address(codes(vector, threadIdx.x % 8, threadIdx.x % 32 / 8)))
                 : "memory");
    return v;
  }
};

template <class Codec, int GROUPS, int TILES, int BATCH>
struct Stage {
  static constexpr int ALL_TILES = GROUPS * TILES * 4, TILE_BYTES = Codec::CODE_BYTES;
  static constexpr int BOXES = sizeof(typename Codec::Input::Stored);  // 128 bytes of each row of x
  static constexpr int X = ALL_TILES * TILE_BYTES, SCALES = X + BOXES * BATCH * 128;
  static constexpr int EXTRA = SCALES + ALL_TILES * Codec::SCALE_BYTES, USED = EXTRA + ALL_TILES * Codec::EXTRA_BYTES;

  alignas(1024) u8 bytes[USED];

  __device__ void copy_weights(const TensorMaps& maps, int tile, int step, Barrier& full) {
    const int entry = Codec::side_entry(step);
    full.arrive_expecting(USED);
    copy_box(bytes, maps.codes, tile, step * (TILE_BYTES / 128), 0, full);
    if (Codec::SCALE_BYTES) copy_box(bytes + SCALES, maps.scales, 0, tile, entry * Codec::SCALE_BYTES, full);
    if (Codec::EXTRA_BYTES) copy_box(bytes + EXTRA, maps.extra, 0, tile, entry * Codec::EXTRA_BYTES, full);
  }

  __device__ void copy_inputs(const TensorMaps& maps, int step, int first_row, Barrier& full) {
#pragma unroll
    for (int box = 0; box < BOXES; box++)
      copy_box(bytes + X + box * BATCH * 128, maps.x, 0, first_row, (step * BOXES + box) * 128, full);
  }

  __device__ Staged tile(int i) const {
    return {bytes, bytes + SCALES + i * Codec::SCALE_BYTES, bytes + EXTRA + i * Codec::EXTRA_BYTES,
            u32(i * TILE_BYTES)};
  }

  // Starts half a step's products, and waits for those of the half before it.
  __device__ void multiply(typename Codec::Sum (&sums)[TILES][BATCH / 2], const int (&tiles)[TILES], int half) const {
    u32 a[TILES][Codec::OPERANDS][4], positions[TILES] = {};
#pragma unroll
    for (int i = 0; i < TILES; i++) {
      Codec::prepare(a[i], positions[i], tile(tiles[i]), half);
      if (Codec::SPARSE) pin(positions[i]);
#pragma unroll
      for (int e = 0; e < Codec::OPERANDS * 4; e++) pin(a[i][e / 4][e % 4]);
    }
    begin_products();
#pragma unroll
    for (int o = 0; o < Codec::OPERANDS; o++) {
      const int column = (half * Codec::OPERANDS + o) * (BOXES * 64 / Codec::OPERANDS);
      const u32 x = shared_address(bytes) % (1 << 18) / 16 + (X + column / 128 * BATCH * 128 + column % 128) / 16;
#pragma unroll
      for (int i = 0; i < TILES; i++) {
        using T = typename Codec::Input;
        if (o % 2 == 0)
          warpgroup_product<T, Codec::SPARSE, 0, BATCH>(sums[i], a[i][o], x, positions[i]);
        else if constexpr (Codec::OPERANDS > 1)
          warpgroup_product<T, Codec::SPARSE, 1, BATCH>(sums[i], a[i][o], x, positions[i]);
      }
    }
    commit_products();
    wait_for_products<1>();
  }
};

// Each block of the cluster adds up a share of the rows, four adjacent outputs to a thread.
template <class Codec, class Out, int WIDTH, int THREADS>
__device__ void write_tile(const Operands& op, const typename Codec::Sum* partial, const Factors<Codec, Out>* factors,
                           int first_row, int rows, u32 first_column, int splits) {
  using Stored = typename Out::Stored;
  struct alignas(16) Sums {
    typename Codec::Sum of[4];
  };
  struct alignas(4 * sizeof(Stored)) Outputs {
    Stored of[4];
  };
  constexpr int QUADS = WIDTH / 4, STRIDE = THREADS / QUADS, IN_FLIGHT = 4;
  const int rank = blockIdx.x % splits, end = rows * (rank + 1) / splits,
            n = first_column + threadIdx.x % QUADS * 4;
  if (n >= op.N) return;
  Factors<Codec, Out> columns[4];
#pragma unroll
  for (int e = 0; e < 4; e++) columns[e] = factors[threadIdx.x % QUADS * 4 + e];

  for (int row = rows * rank / splits + threadIdx.x / QUADS; row < end; row += IN_FLIGHT * STRIDE) {
    const Sums* own = (const Sums*)partial + row * (QUADS + 1) + threadIdx.x % QUADS;
    Sums total[IN_FLIGHT] = {};
    auto add = [&](const Sums* from) {
#pragma unroll
      for (int r = 0; r < IN_FLIGHT; r++) {
        Sums part = {};
        if (row + r * STRIDE < end) part = from[r * STRIDE * (QUADS + 1)];
#pragma unroll
        for (int e = 0; e < 4; e++) total[r].of[e] += part.of[e];
      }
    };
    if (splits == 1) add(own);
#pragma unroll 2
    for (int other = 0; other < splits && splits > 1; other++) add(in_block(own, other));
    if constexpr (ROTATED<Codec>) {
      static_assert(WIDTH % 128 == 0);
#pragma unroll
      for (int r = 0; r < IN_FLIGHT; r++) hadamard(total[r].of);
    }
#pragma unroll
    for (int r = 0; r < IN_FLIGHT; r++) {
      if (row + r * STRIDE >= end) break;
      Stored* y = static_cast<Stored*>(op.y) + size_t(first_row + row + r * STRIDE) * op.N + n;
      Outputs out;
#pragma unroll
      for (int e = 0; e < 4; e++) out.of[e] = columns[e].apply(total[r].of[e], factors[row + r * STRIDE]);
      if (op.N % 4 == 0) *(Outputs*)y = out;
#pragma unroll
      for (int e = 0; e < 4; e++)
        if (op.N % 4 && n + e < op.N) y[e] = out.of[e];
    }
  }
}

// Two warpgroups with 128 sums a thread need the registers that a third one, which only copies, gives up.
template <int TILES, int BATCH>
constexpr int COPYING_THREADS = TILES * BATCH > 128 ? 128 : 32;

// RESIDENT blocks fit on a multiprocessor. tiled.py works out SHARED_BYTES, which is checked here.
// With EXPERTS, the blocks of one batch are neighbours, so that they find its rows in L2, and K is not split.
template <class Codec, class Out, int GROUPS, int TILES, int BATCH, int STAGES, int RESIDENT, int SHARED_BYTES,
          bool EXPERTS>
__global__ void __launch_bounds__(GROUPS * 128 + COPYING_THREADS<TILES, BATCH>, RESIDENT)
    tiled(const __grid_constant__ TensorMaps maps, const Operands op, const int cluster_size) {
  constexpr int THREADS = GROUPS * 128, WIDTH = GROUPS * TILES * 64;
  constexpr bool TRADES_REGISTERS = COPYING_THREADS<TILES, BATCH> == 128;
  using Slot = Stage<Codec, GROUPS, TILES, BATCH>;
  union Work {
    Slot stages[STAGES];
    struct {
      typename Codec::Sum partial[BATCH][WIDTH + 4];  // + 4: no bank conflicts
      Factors<Codec, Out> factors[THREADS];
    } result;  // NVRTC 12.6 rejects an anonymous struct
  };
  static_assert(sizeof(Work) + 2 * STAGES * sizeof(Barrier) == SHARED_BYTES && (GROUPS == 2 || !TRADES_REGISTERS));
  extern __shared__ __align__(1024) u8 shared[];
  Work& work = *(Work*)shared;
  Barrier *full = (Barrier*)(&work + 1), *empty = full + STAGES;

  const int splits = EXPERTS ? 1 : cluster_size, rank = blockIdx.x % splits;
  const u32 column_block = EXPERTS ? blockIdx.x : blockIdx.y;
  const Batch batch = op.batch<EXPERTS, BATCH>(blockIdx.x / splits);
  if (EXPERTS && batch.first >= batch.end) return wait_for_previous_kernel();
  const int first = op.steps() * rank / splits, count = op.steps() * (rank + 1) / splits - first;
  if (threadIdx.x < STAGES) full[threadIdx.x].init(1), empty[threadIdx.x].init(THREADS / 32);
  __syncthreads();

  if (threadIdx.x >= THREADS) {
    if constexpr (TRADES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == THREADS) {
      const int tile = batch.expert * op.tiles() + column_block * Slot::ALL_TILES;
      prefetch(maps.x);
      for (int i = 0; i < min(count, STAGES); i++) work.stages[i].copy_weights(maps, tile, first + i, full[i]);
      const int part = first_row_of_part<Codec>(op, column_block * WIDTH);
      wait_for_previous_kernel();
      release_next_kernel();  // any earlier, and its blocks would crowd onto the multiprocessors that come free first
      for (int i = 0; i < count; i++) {
        const int slot = i % STAGES;
        if (i >= STAGES) {
          empty[slot].wait((i / STAGES - 1) % 2);
          work.stages[slot].copy_weights(maps, tile, first + i, full[slot]);
        }
        work.stages[slot].copy_inputs(maps, first + i, part + batch.input, full[slot]);
      }
    }
  } else {
    if constexpr (TRADES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    int tiles[TILES];  // past the matrix's end a warp repeats the last tile, since zeros are no valid positions
    typename Codec::Sum sums[TILES][BATCH / 2] = {};
#pragma unroll
    for (int i = 0; i < TILES; i++) tiles[i] = min(warp * TILES + i, op.tiles() - 1 - column_block * Slot::ALL_TILES);
#pragma unroll
    for (int e = 0; e < TILES * BATCH / 2; e++) pin(sums[e % TILES][e / TILES]);
    wait_for_previous_kernel();
    const auto factors =
        Factors<Codec, Out>::fetch(op, batch.expert, column_block * WIDTH + threadIdx.x, batch.input + threadIdx.x);

#pragma unroll 1
    for (int i = 0, slot = 0, before = 0, phase = 0; i < count; i++) {
      full[slot].wait(phase);
      work.stages[slot].multiply(sums, tiles, 0);
      if (i > 0 && threadIdx.x % 32 == 0) empty[before].arrive();
      work.stages[slot].multiply(sums, tiles, 1);
      before = slot;
      if (++slot == STAGES) slot = 0, phase ^= 1;
    }
    wait_for_products<0>();
#pragma unroll
    for (int e = 0; e < TILES * BATCH / 2; e++) pin(sums[e % TILES][e / TILES]);

    auto sync_block = [] { asm volatile("bar.sync 1,%0;" ::"n"(THREADS) : "memory"); };
    sync_block();  // the sums overwrite the stages
    work.result.factors[threadIdx.x] = factors;
#pragma unroll
    for (int i = 0; i < TILES; i++)
#pragma unroll
      for (int e = 0; e < BATCH / 2; e++)
        work.result.partial[e / 4 * 8 + t * 2 + e % 2][(warp * TILES + i) * TILE_ROWS + e / 2 % 2 * 8 + g] = sums[i][e];
    splits > 1 ? sync_cluster() : sync_block();
    write_tile<Codec, Out, WIDTH, THREADS>(op, work.result.partial[0], work.result.factors, batch.first,
                                           min(BATCH, batch.end - batch.first), column_block * WIDTH, splits);
    if (splits > 1) meet_cluster();  // a block's memory must outlast its readers
  }
}
