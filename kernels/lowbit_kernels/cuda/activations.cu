// Rounds 16-bit activations to a narrower format and expands them again, so that a 16-bit product sees what a product
// in that format would. Every intermediate is rounded where the twin in activations.py rounds it.
#include "rounding.cuh"
#include "vectors.cuh"

// An element type is a small float. int8 is one whose numbers are all subnormal.
// TOP is what a group's largest magnitude is mapped to.
struct int8 {
  static constexpr float LOWEST = -128, LARGEST = 127, TOP = 127.5, SMALLEST_NORMAL = 128;
  static constexpr int MANTISSA = 7;
};
struct fp8 {
  static constexpr float LOWEST = -448, LARGEST = 448, TOP = 448, SMALLEST_NORMAL = 0x1p-6f;
  static constexpr int MANTISSA = 3;
};
struct fp4 {
  static constexpr float LOWEST = -6, LARGEST = 6, TOP = 6, SMALLEST_NORMAL = 1;
  static constexpr int MANTISSA = 1;
};

enum class Scale { input, fixed, e4m3, e8m0 };

__device__ inline float power_of_two_below(float value) { return __uint_as_float(__float_as_uint(value) & 0x7f800000); }

// Ties go to the even neighbour, and a NaN stays one.
template <class Element>
__device__ float nearest(float value) {
  value = value < Element::LOWEST ? Element::LOWEST : value > Element::LARGEST ? Element::LARGEST : value;
  // Near this number, float32 has the spacing that the element type has near the value.
  float offset = fmaxf(power_of_two_below(value), Element::SMALLEST_NORMAL) * (3 << 22 - Element::MANTISSA);
  return __fsub_rn(__fadd_rn(value, offset), offset);
}

// The scale of a group whose largest magnitude is `largest`. Where it would be zero, each format has a stand-in.
template <class T, class Element, Scale SCALE>
__device__ float scale_of(float largest, const float* given) {
  if constexpr (SCALE == Scale::fixed) {
    return rounded<T>(*given);
  } else if constexpr (SCALE == Scale::e8m0) {
    constexpr int ONE = 1 << T::MANTISSA;
    float power = T::read(T::write(largest) + ONE / 4 & -ONE);  // upwards from a mantissa of 1.75
    float scale = rounded<T>(fmaxf(power / power_of_two_below(Element::LARGEST), 0x1p-127f));
    return scale == 0 ? 1 : scale;
  } else if constexpr (SCALE == Scale::e4m3) {
    float scale = nearest<fp8>(__fmul_rn(rounded<T>(largest / Element::TOP), *given));
    return (scale == 0 ? 0.125f : scale) / *given;
  } else {
    float scale = rounded<T>(largest / Element::TOP);
    return scale == 0 ? 1.f / (1 << T::MANTISSA) : scale;
  }
}

// A thread takes eight values of row blockIdx.x, which has `count` such vectors. GROUP is 0 for the whole row.
// `given` is the fixed or global scale, and `given_stride` is 1 if each row has its own.
template <class T, class Element, int GROUP, Scale SCALE, int THREADS>
__global__ void __launch_bounds__(THREADS)
    fake_quantize(const uint4* x, const float* given, uint4* y, int count, int given_stride) {
  release_next_kernel();
  wait_for_previous_kernel();
  const size_t row = size_t(blockIdx.x) * count;
  const int i = blockIdx.y * THREADS + threadIdx.x;
  float values[8], largest = 0;
  unpack_eight<T>(values, i < count ? x[row + i] : uint4{});

  if constexpr (GROUP > 0) {
#pragma unroll
    for (float value : values) largest = fmaxf(largest, fabsf(value));
#pragma unroll
    for (int offset = GROUP / 16; offset > 0; offset /= 2)
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, offset));
  } else if constexpr (SCALE != Scale::fixed) {
    largest = largest_magnitude<T, THREADS>(x + row, count);
  }
  const float scale = scale_of<T, Element, SCALE>(largest, given + blockIdx.x * given_stride);

#pragma unroll
  for (float& value : values) {  // a global scale is float32, and makes the quotient so
    float quotient = value / scale;
    value = nearest<Element>(SCALE == Scale::e4m3 ? quotient : rounded<T>(quotient)) * scale;
  }
  if (i < count) y[row + i] = pack_eight<T>(values);
}
