// Number types, loads and launch ordering. No toolkit header is included, so NVRTC alone compiles it.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;

constexpr int TILE_ROWS = 16;      // output features in one tensor-core operand
constexpr int STEP_COLUMNS = 128;  // input features that a warp consumes at a time

// The 16-bit types work on pairs, packed in one register.
// A byte, or-ed into BYTE_BASE, is a number that rises evenly with it: by BYTE_UNIT, once multiplied by BYTE_FACTOR.
// DOUBLING is the exponent's lowest bit.
struct BF16 {
  using Stored = u16;
  using Pair = u32;
  static constexpr int MANTISSA = 7;
  static constexpr u32 ONES = 0x3f803f80;
  // The bytes are the 256 smallest numbers, 2^-133 apart. The factor, 2^76, leaves room for scales up to 2^52.
  static constexpr u32 BYTE_BASE = 0, BYTE_FACTOR = 0x65806580, DOUBLING = 0x00800080;
  static constexpr float BYTE_UNIT = 0x1p-57f;

  static __device__ float2 widen(u32 pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
  static __device__ u32 narrow(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0,%1,%2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static __device__ u32 fma(u32 a, u32 b, u32 c) {
    asm("fma.rn.bf16x2 %0,%1,%2,%3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
    return a;
  }
  static __device__ float read(u16 value) { return widen(value).x; }
  static __device__ u16 write(float value) { return narrow(value, 0); }
};

struct FP16 {
  using Stored = u16;
  using Pair = u32;
  static constexpr int MANTISSA = 10;
  static constexpr u32 ONES = 0x3c003c00;
  // The bytes are the numbers from 1024 on, and the factor is 1.
  static constexpr u32 BYTE_BASE = 0x64006400, BYTE_FACTOR = 0x3c003c00, DOUBLING = 0x04000400;
  static constexpr float BYTE_UNIT = 1;

  static __device__ float2 widen(u32 pair) {
    float2 v;
    asm("{.reg .f16 l,h; mov.b32 {l,h},%2; cvt.f32.f16 %0,l; cvt.f32.f16 %1,h;}"
        : "=f"(v.x), "=f"(v.y)
        : "r"(pair));
    return v;
  }
  static __device__ u32 narrow(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0,%1,%2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static __device__ u32 fma(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0,%1,%2,%3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
    return a;
  }
  static __device__ float read(u16 value) { return widen(value).x; }
  static __device__ u16 write(float value) { return narrow(value, 0); }
};

struct FP32 {
  using Stored = float;
  using Pair = float2;
  static __device__ float2 widen(float2 pair) { return pair; }
  static __device__ float read(float value) { return value; }
  static __device__ float write(float value) { return value; }
};

struct INT8 {
  using Stored = u8;
  static constexpr float LARGEST = 127;
};

struct FP8 {  // e4m3
  using Stored = u8;
  static constexpr float LARGEST = 448;
};

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;

// sm_80 has no bf16 multiplication, only the fused form.
template <class T>
__device__ u32 times(u32 a, u32 b) {
  return T::fma(a, b, 0x80008000);
}

// (word & mask) ^ pattern. Written in C++, two constants would cost two instructions.
__device__ inline u32 splice(u32 word, u32 mask, u32 pattern) {
  asm("lop3.b32 %0,%1,%2,%3,0x6a;" : "=r"(word) : "r"(word), "r"(mask), "r"(pattern));
  return word;
}

// A pair's low or high half, twice.
__device__ inline u32 both_halves(u32 pair, bool high) { return __byte_perm(pair, 0, high ? 0x3232 : 0x1010); }

__device__ inline u32 word_of(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

// Weights are read once, so they bypass L1 and leave it to the activations. Marked as read-only (.nc), they would
// be free to sink below wait_for_previous_kernel(), and the compiler does move them there.
__device__ inline uint4 stream(const uint4* address) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3},[%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}
__device__ inline uint2 stream(const uint2* address) {
  uint2 v;
  asm volatile("ld.global.L1::no_allocate.v2.u32 {%0,%1},[%2];" : "=r"(v.x), "=r"(v.y) : "l"(address));
  return v;
}
__device__ inline u32 stream(const u32* address) {
  u32 v;
  asm volatile("ld.global.L1::no_allocate.u32 %0,[%1];" : "=r"(v) : "l"(address));
  return v;
}

// Starts to bring memory into L2 (sm_90 and later). The address and the size are multiples of 16.
__device__ inline void prefetch(const void* address, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  if (bytes) asm volatile("cp.async.bulk.prefetch.L2.global [%0],%1;" ::"l"(address), "r"(bytes) : "memory");
#endif
}

// A barrier of the block's first THREADS threads.
template <int THREADS>
__device__ void sync_threads() {
  asm volatile("bar.sync 0,%0;" ::"n"(THREADS) : "memory");
}

// Programmatic dependent launch (sm_90 and later): a kernel starts while the one before it drains.
// Until wait_for_previous_kernel() it may touch only weights.
__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
