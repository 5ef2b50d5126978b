// wgmma: matrix products by four warps together, which run beside the warps' other instructions.
//
// A product has 64 rows, 16 for each warp. The host spells out the operands for its columns.
#pragma once

#include "conv/dense/wgmma/stream.cuh"

namespace jaxconv::conv::wgmma {

// A lane has two neighbouring columns of each 8: x and y in row lane / 4, z and w 8 rows on.
using Sums = float4[JAXCONV_COLUMNS / kGroupColumns];

// Of rows in shared memory, in groups of 8 that lie `group_rows` apart. If a transposed one is
// wider than a row, it goes on `block_bytes` further.
struct Matrix {
  uint64_t descriptor;

  __device__ __forceinline__ Matrix(const void* shared, int group_rows, int block_bytes = 16) {
    constexpr uint32_t kSwizzle128 = 1 << 30;
    descriptor = uint64_t(group_rows * kRowBytes / 16 | kSwizzle128) << 32 |
                 block_bytes / 16 << 16 | cuda::shared_address(shared) / 16;
  }

  __device__ __forceinline__ Matrix operator+(unsigned bytes) const {
    Matrix moved = *this;
    reinterpret_cast<uint2&>(moved.descriptor).x += bytes / 16;
    return moved;
  }
};

// Comes between writing the registers of products and starting them.
__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Closes a batch of products, and waits until at most kPending batches are running.
template <int kPending>
__device__ __forceinline__ void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0;" ::"n"(kPending)
               : "memory");
}

// Waits for all products. Only then may their sums be touched.
__device__ __forceinline__ void await(Sums& c) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : JAXCONV_SUM_OPERANDS::"memory");
}

#define JAXCONV_WGMMA(depth_and_types, operands, ...)                                         \
  asm volatile("wgmma.mma_async.sync.aligned." JAXCONV_SHAPE depth_and_types " " JAXCONV_SUMS \
               ", " operands ";"                                                              \
               : JAXCONV_SUM_OPERANDS                                                         \
               : __VA_ARGS__)
#define JAXCONV_WGMMA_16(...)                           \
  if constexpr (std::is_same_v<Element, cuda::Float16>) \
    JAXCONV_WGMMA("k16.f32.f16.f16", __VA_ARGS__);      \
  else                                                  \
    JAXCONV_WGMMA("k16.f32.bf16.bf16", __VA_ARGS__)

// These start c += a * b. The rows of both run along the depth.
template <class Element>
__device__ __forceinline__ void add_product(Sums& c, Matrix a, Matrix b) {
  if constexpr (std::is_same_v<Element, cuda::Float8>) {
    JAXCONV_WGMMA("k32.f32.e4m3.e4m3", JAXCONV_MATRICES ", 1, 1, 1", "l"(a.descriptor),
                  "l"(b.descriptor));
  } else {
    JAXCONV_WGMMA_16(JAXCONV_MATRICES ", 1, 1, 1, 0, 0", "l"(a.descriptor), "l"(b.descriptor));
  }
}

// Here `a` is in registers, as mma.sync has it, and the rows of `b` run along c's columns.
template <class Element>
__device__ __forceinline__ void add_transposed_product(Sums& c, uint4 a, Matrix b) {
  JAXCONV_WGMMA_16(JAXCONV_REGISTERS_AND_MATRIX ", 1, 1, 1, 1", "r"(a.x), "r"(a.y), "r"(a.z),
                   "r"(a.w), "l"(b.descriptor));
}

// It has half the depth, and cannot transpose.
__device__ __forceinline__ void add_tf32_product(Sums& c, uint4 a, Matrix b) {
  JAXCONV_WGMMA("k8.f32.tf32.tf32", JAXCONV_REGISTERS_AND_MATRIX ", 1, 1, 1", "r"(a.x), "r"(a.y),
                "r"(a.z), "r"(a.w), "l"(b.descriptor));
}

__device__ __forceinline__ void clear(Sums& c) {
#pragma unroll
  for (float4& sum : c) sum = {};
}

}  // namespace jaxconv::conv::wgmma
