// Named wrappers for everything that is not plain CUDA C++. All of it runs on sm_80 and later.
#pragma once

#include <cstdint>
#include <type_traits>

#include "device/cuda/half.cuh"

namespace jaxconv::cuda {

__device__ __forceinline__ char* dynamic_shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// Starts a copy of `bytes` from global to shared memory, and fills up to kBytes with zeros.
template <int kBytes>
__device__ __forceinline__ void copy_async(void* shared, const void* global, int bytes = kBytes) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(shared)),
                 "l"(global), "n"(kBytes), "r"(bytes)
                 : "memory");
  }
}

// Copies all kBytes, or without touching `global`, writes zeros.
template <int kBytes, bool kSkipsL1 = false>
__device__ __forceinline__ void copy_async_or_clear(void* shared, const void* global, bool copies) {
#define JAXCONV_COPY(cache)                                                              \
  asm volatile("{ .reg .pred clears; setp.eq.b32 clears, %3, 0; cp.async." cache         \
               ".shared.global [%0], [%1], %2, clears; }" ::"r"(shared_address(shared)), \
               "l"(global), "n"(kBytes), "r"(int(copies))                                \
               : "memory")
  if constexpr (kSkipsL1)
    JAXCONV_COPY("cg");
  else
    JAXCONV_COPY("ca");
#undef JAXCONV_COPY
}

// `global + count * bytes` in one instruction. The compiler would make it two additions.
__device__ __forceinline__ char* stepped(char* global, int count, int bytes) {
  if (count == 0) return global;
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(global) : "r"(bytes), "r"(count));
  return global;
}

// Hides how an address was made, so that the compiler keeps it and adds constants to it. Otherwise
// it works out each sum afresh.
template <class T>
__device__ __forceinline__ T* opaque(T* global) {
  asm("" : "+l"(global));
  return global;
}

// A copy that stays in its branch. The compiler would select among all branches' values instead.
__device__ __forceinline__ float pinned(float value) {
  asm volatile("mov.b32 %0, %0;" : "+f"(value));
  return value;
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most the last kPending groups are in flight.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Lets the next kernel begin, if its Grid `overlaps`. Before sm_90, it never does. That kernel must
// be ours: XLA's start early too, and ptxas may move their loads ahead of their wait.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Waits for all threads of a cooperative launch, and makes their writes visible. NVRTC has no
// cooperative groups, so this takes the counter that the driver gives such a launch. All arrivals
// together add 2^31 to it.
__device__ __forceinline__ void sync_grid() {
  __syncthreads();
  if (threadIdx.x == 0) {
    uint32_t high, low;
    asm("mov.b32 %0, %%envreg1; mov.b32 %1, %%envreg2;" : "=r"(high), "=r"(low));
    uint32_t* counter = reinterpret_cast<uint32_t*>(uint64_t(high) << 32 | low) + 1;
    const uint32_t share = blockIdx.x ? 1 : (1u << 31) - (gridDim.x - 1);
    uint32_t before, now;
    asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(share)
                 : "memory");
    do {
      asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
    } while ((before ^ now) >> 31 == 0);
  }
  __syncthreads();
}

// To row `index` of an array whose rows are kPitch bytes apart, unless that is negative. Written in
// C++, each store would get a branch, and all that it needs would move behind that.
#define JAXCONV_STORE_ROW(store, ...)                                                              \
  asm volatile(                                                                                    \
      "{ .reg .pred p; .reg .b64 at; setp.ge.s32 p, %1, 0; mad.wide.u32 at, %1, %2, %0; @p " store \
      "; }" ::"l"(first),                                                                          \
      "r"(index), "n"(kPitch), __VA_ARGS__)

template <int kPitch>
__device__ __forceinline__ void store_row(char* first, int index, uint32_t value) {
  JAXCONV_STORE_ROW("st.global.b32 [at], %3", "r"(value));
}

template <int kPitch>
__device__ __forceinline__ void store_row(char* first, int index, uint2 value) {
  JAXCONV_STORE_ROW("st.global.v2.b32 [at], {%3, %4}", "r"(value.x), "r"(value.y));
}

#undef JAXCONV_STORE_ROW

// Without a branch, behind which all that it needs would move.
__device__ __forceinline__ void store_shared_if(bool stores, uint4* shared, uint4 value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
          int(stores)),
      "r"(shared_address(shared)), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

// Left to itself, the compiler may split a vector that was built from parts into narrow stores.
__device__ __forceinline__ void store_global(void* global, uint4 value) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(value.x), "r"(value.y),
               "r"(value.z), "r"(value.w));
}

__device__ __forceinline__ void store_global(void* global, uint16_t value) {
  asm volatile("st.global.b16 [%0], %1;" ::"l"(global), "h"(value));
}

__device__ __forceinline__ void store_global(void* global, uint32_t value) {
  asm volatile("st.global.b32 [%0], %1;" ::"l"(global), "r"(value));
}

__device__ __forceinline__ void store_global(void* global, uint2 value) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(global), "r"(value.x), "r"(value.y));
}

// A load and a store that other blocks see without a fence. Each half is atomic.
__device__ __forceinline__ double2 load_relaxed(const double2* global) {
  double2 value;
  asm volatile("ld.relaxed.gpu.global.v2.f64 {%0, %1}, [%2];"
               : "=d"(value.x), "=d"(value.y)
               : "l"(global));
  return value;
}

__device__ __forceinline__ void store_relaxed(double2* global, double2 value) {
  asm volatile("st.relaxed.gpu.global.v2.f64 [%0], {%1, %2};" ::"l"(global), "d"(value.x),
               "d"(value.y)
               : "memory");
}

__device__ __forceinline__ float2 load_relaxed(const float2* global) {
  float2 value;
  asm volatile("ld.relaxed.gpu.global.v2.f32 {%0, %1}, [%2];"
               : "=f"(value.x), "=f"(value.y)
               : "l"(global));
  return value;
}

__device__ __forceinline__ void store_relaxed(float2* global, float2 value) {
  asm volatile("st.relaxed.gpu.global.v2.f32 [%0], {%1, %2};" ::"l"(global), "f"(value.x),
               "f"(value.y)
               : "memory");
}

// The low, or the high, 16 bits of each.
__device__ __forceinline__ uint32_t low_halves(uint32_t first, uint32_t second) {
  return __byte_perm(first, second, 0x5410);
}

__device__ __forceinline__ uint32_t high_halves(uint32_t first, uint32_t second) {
  return __byte_perm(first, second, 0x7632);
}

// A 16 x 16 matrix of 16-bit values as the tensor cores take it. Lane i gives the address of row
// i % 16, from column i / 16 * 8 on.
__device__ __forceinline__ uint4 ldmatrix(const void* shared) {
  uint4 a;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a.x), "=r"(a.y), "=r"(a.z), "=r"(a.w)
               : "r"(shared_address(shared))
               : "memory");
  return a;
}

// The same with each 8 x 8 block transposed.
__device__ __forceinline__ uint4 load_transposed_matrix(const void* shared) {
  uint4 a;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a.x), "=r"(a.y), "=r"(a.z), "=r"(a.w)
               : "r"(shared_address(shared))
               : "memory");
  return a;
}

// Rounds to nearest. The tensor cores would truncate.
__device__ __forceinline__ uint32_t to_tf32(float value) {
  uint32_t bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));  // one instruction
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return bits;
}

// a (16 x 16) * b (16 x 8) + c, on a warp's tensor core. Each register of `a` and `b` is a pair
// from an 8 x 8 block, down the blocks and then across; `c` has a pair from its upper and lower
// half. TF32 has half the depth, and one value where the others have a pair.
template <class T>
__device__ __forceinline__ float4 mma(uint4 a, uint2 b, float4 c) {
  float4 d;
#define JAXCONV_MMA(shape, type)                                                                 \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                           \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"        \
               : "=f"(d.x), "=f"(d.y), "=f"(d.z), "=f"(d.w)                                      \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "f"(c.x), "f"(c.y), \
                 "f"(c.z), "f"(c.w))
  if constexpr (std::is_same_v<T, Float16>)
    JAXCONV_MMA("m16n8k16", "f16");
  else if constexpr (std::is_same_v<T, float>)
    JAXCONV_MMA("m16n8k8", "tf32");
  else
    JAXCONV_MMA("m16n8k16", "bf16");
#undef JAXCONV_MMA
  return d;
}

// One instruction each. The relative error is 2^-22.
#define JAXCONV_APPROXIMATE(name, instruction)                   \
  __device__ __forceinline__ float approximate_##name(float x) { \
    asm(instruction ".f32 %0, %0;" : "+f"(x));                   \
    return x;                                                    \
  }
JAXCONV_APPROXIMATE(exp2, "ex2.approx.ftz")
JAXCONV_APPROXIMATE(reciprocal, "rcp.approx.ftz")

}  // namespace jaxconv::cuda
