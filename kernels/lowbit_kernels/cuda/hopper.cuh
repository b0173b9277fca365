// Hopper's barriers, tensor copies, clusters and warpgroup products, as thin wrappers of PTX.
#pragma once
#include "common.cuh"

struct alignas(64) TensorMap {
  u8 opaque[128];
};

__device__ inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Counts arrivals and copied bytes. Each time both are complete, its phase flips.
struct Barrier {
  unsigned long long state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0],%1;" ::"r"(shared_address(this)), "r"(arrivals));
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _,[%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _,[%0],%1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  __device__ void wait(int phase) {
    asm volatile("{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done,[%0],%1; @!done bra AGAIN;}"
                 ::"r"(shared_address(this)), "r"(phase)
                 : "memory");
  }
};

// Copies the box at [a][b][c] of a 3-D array of bytes. What lies outside the array arrives as zeros.
__device__ inline void copy_box(void* to, const TensorMap& from, int a, int b, int c, Barrier& done) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0],[%1,{%2,%3,%4}],[%5];"
               ::"r"(shared_address(to)), "l"(&from), "r"(c), "r"(b), "r"(a), "r"(shared_address(&done))
               : "memory");
}

// Copies bytes that are read once, and so first to leave the L2 cache. Both addresses and the size are multiples of 16.
__device__ inline void stream_bytes(void* to, const void* from, u32 bytes, Barrier& done) {
  asm volatile("{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy,1.0;"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0],[%1],%2,[%3],policy;}"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&done))
               : "memory");
}

__device__ inline void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Where a swizzled copy puts a byte: it permutes each row's 16-byte vectors, so that columns span all banks.
__device__ inline u32 swizzled(u32 offset) { return offset ^ (offset >> 3 & 0x70); }

// Orders no memory, unlike a plain cluster barrier, which waits for every store to reach the L2 cache.
__device__ inline void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// After this, the cluster's blocks see each other's shared memory.
__device__ inline void sync_cluster() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
  meet_cluster();
}

template <class T>
__device__ const T* in_block(const T* own, int rank) {
  asm("mapa.u64 %0,%0,%1;" : "+l"(own) : "r"(rank));
  return own;
}

// The compiler must neither move a register's other uses across this point, nor know its value.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ inline void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
__device__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// wgmma names each of its accumulators, so its text has to be built for each width.
#define SUMS_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define SUMS_32 SUMS_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_64                                                                  \
  SUMS_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48" \
          ",%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define BIND_8(C, i) C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3]), C(d[i + 4]), C(d[i + 5]), C(d[i + 6]), C(d[i + 7])
#define BIND_16(C, i) BIND_8(C, i), BIND_8(C, i + 8)
#define BIND_32(C, i) BIND_16(C, i), BIND_16(C, i + 16)
#define BIND_64(C, i) BIND_32(C, i), BIND_32(C, i + 32)
#define WGMMA_OF(N, COUNT, INPUTS, MASK, KIND, REST, C, TAIL)                                                 \
  if constexpr (BATCH == N)                                                                                   \
    asm volatile("wgmma.mma_async" KIND ".sync.aligned.m64n" #N REST " {" SUMS_##COUNT "}," INPUTS MASK TAIL \
                 : BIND_##COUNT(C, 0)                                                                         \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(positions), "n"(HALF));
#define WGMMA(MASK, ...)                                                       \
  {                                                                            \
    WGMMA_OF(32, 16, "{%16,%17,%18,%19},%20", MASK(",%21,%22"), __VA_ARGS__)   \
    WGMMA_OF(64, 32, "{%32,%33,%34,%35},%36", MASK(",%37,%38"), __VA_ARGS__)   \
    WGMMA_OF(128, 64, "{%64,%65,%66,%67},%68", MASK(",%69,%70"), __VA_ARGS__)  \
  }
#define WITH(TEXT) TEXT
#define WITHOUT(TEXT)

// d += a x^T, for four warps' 16 rows of weights each, and BATCH swizzled 128-byte rows of x in shared memory.
// `x` is their address over 16.
// HALF says which two of a row's four lanes supply a 16-bit sparse operand's positions.
template <class T, bool SPARSE, int HALF, int BATCH, class Sum>
__device__ void warpgroup_product(Sum (&d)[BATCH / 2], const u32 (&a)[4], u32 x, u32 positions) {
  constexpr unsigned long long SWIZZLE_128 = 1ull << 62, EIGHT_ROWS_APART = 1024ull / 16 << 32;
  const unsigned long long b = SWIZZLE_128 | EIGHT_ROWS_APART | x;
  if constexpr (!SPARSE && same<T, BF16>) WGMMA(WITHOUT, "", "k16.f32.bf16.bf16", "+f", ",1,1,1,0;")
  if constexpr (!SPARSE && same<T, FP16>) WGMMA(WITHOUT, "", "k16.f32.f16.f16", "+f", ",1,1,1,0;")
  if constexpr (!SPARSE && same<T, INT8>) WGMMA(WITHOUT, "", "k32.s32.s8.s8", "+r", ",1;")
  if constexpr (SPARSE && same<T, BF16>) WGMMA(WITH, ".sp", "k32.f32.bf16.bf16", "+f", ",1,1,1,0;")
  if constexpr (SPARSE && same<T, FP16>) WGMMA(WITH, ".sp", "k32.f32.f16.f16", "+f", ",1,1,1,0;")
  if constexpr (SPARSE && same<T, INT8>) WGMMA(WITH, ".sp", "k64.s32.s8.s8", "+r", ",1;")
  if constexpr (SPARSE && same<T, FP8>) WGMMA(WITH, ".sp", "k64.f32.e4m3.e4m3", "+f", ",1,1,1;")
}
