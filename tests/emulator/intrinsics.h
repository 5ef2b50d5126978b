// What CUDA C++ has built in, as far as the dense kernels use it.
#pragma once

#include <cmath>
#include <cstdint>

#include "fibers.h"

#define __device__
#define __global__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __expf expf
#define __fdividef(a, b) (float(a) / (b))
#define __fmul_rn(a, b) ((a) * (b))
#define rsqrtf(a) (1 / sqrtf(a))
#define __popc __builtin_popcount
#define __ffs __builtin_ffs

template <class T>
struct Two {
  T x, y;
};
template <class T>
struct Four {
  T x, y, z, w;
};
using int2 = Two<int>;
using uint2 = Two<uint32_t>;
using float2 = Two<float>;
using uint4 = Four<uint32_t>;
using float4 = Four<float>;

using std::max, std::min;

inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
// Inlined, it makes GCC 12 drop a mask in `unscaled`.
[[gnu::noipa]] inline float __uint_as_float(uint32_t bits) {
  return __builtin_bit_cast(float, bits);
}
inline float __int_as_float(int bits) { return __uint_as_float(bits); }
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t bytes = 0;
  for (int i = 0; i < 4; ++i)
    bytes |= ((uint64_t(high) << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return bytes;
}
inline uint32_t __vimin3_u32(uint32_t a, uint32_t b, uint32_t c) { return min({a, b, c}); }

template <class T>
T __ldg(const T* from) {
  return *from;
}
#define __ldcg __ldg
#define __ldca __ldg

template <class T>
void atomicMax(T* to, T value) {
  *to = max(*to, value);
}
template <class T>
void atomicMin(T* to, T value) {
  *to = min(*to, value);
}
inline void atomicOr(uint32_t* to, uint32_t value) { *to |= value; }

inline int atomicAdd(int* to, int value) { return (*to += value) - value; }

inline void __threadfence() {}
inline void __syncthreads() { emulator::meet(0, blockDim.x); }
inline void __syncwarp() { emulator::exchange(0); }

template <class T>
T __shfl_sync(unsigned, T own, int lane, int width = emulator::kLanes) {
  return emulator::exchange(own)[threadIdx.x % emulator::kLanes / width * width + lane % width];
}

template <class T>
T __shfl_xor_sync(unsigned mask, T own, int bits) {
  return __shfl_sync(mask, own, threadIdx.x ^ bits);
}

template <class T, class Combine>
T reduce_lanes(T own, Combine combine) {
  const auto all = emulator::exchange(own);
  return std::accumulate(all.begin(), all.end(), own, combine);
}
#define __reduce_or_sync(mask, own) reduce_lanes(own, std::bit_or())
#define __reduce_max_sync(mask, own) reduce_lanes(own, [](auto a, auto b) { return max(a, b); })
#define __reduce_min_sync(mask, own) reduce_lanes(own, [](auto a, auto b) { return min(a, b); })
#define __ballot_sync(mask, own) \
  reduce_lanes(uint32_t(bool(own)) << threadIdx.x % 32, std::bit_or())
#define __any_sync(mask, own) reduce_lanes(bool(own), std::logical_or())
