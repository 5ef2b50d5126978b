// Named wrappers for Hopper's instructions. On older GPUs they do nothing, and the host never asks.
#pragma once

#include "device/cuda/ptx.cuh"
#include "device/cuda/sm90_tensor_map.h"

#if __CUDA_ARCH__ >= 900
#define JAXCONV_SM90(...) asm volatile(__VA_ARGS__)
#else
#define JAXCONV_SM90(...)
#endif

namespace jaxconv::cuda {

#if __CUDA_ARCH__ >= 900
inline constexpr bool kIsSm90 = true;
#else
inline constexpr bool kIsSm90 = false;
#endif

// Counts the bytes of TMA's copies, in shared memory. One thread expects them, and all may wait.
class Arrivals {
 public:
  __device__ __forceinline__ void initialise() {
    JAXCONV_SM90("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(this)) : "memory");
  }

  __device__ __forceinline__ void expect(int bytes) {
    JAXCONV_SM90(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes) : "memory");
  }

  // `use` counts the calls of `expect` before the one that is awaited.
  __device__ __forceinline__ void wait(int use) {
    JAXCONV_SM90(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        " @!done bra again; }" ::"r"(shared_address(this)),
        "r"(use & 1) : "memory");
  }

 private:
  uint64_t state_;
};

// Starts to copy a box into shared memory. `at` is its corner, outermost axis first.
__device__ __forceinline__ void load_box(void* shared, const TensorMap& map,
                                         const int (&at)[kMapAxes], Arrivals& arrivals) {
  JAXCONV_SM90(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(at[4]), "r"(at[3]), "r"(at[2]), "r"(at[1]), "r"(at[0]),
      "r"(shared_address(&arrivals)) : "memory");
}

// Starts to copy a box out of shared memory.
__device__ __forceinline__ void store_box(const void* shared, const TensorMap& map,
                                          const int (&at)[kMapAxes]) {
  JAXCONV_SM90(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];"
      " cp.async.bulk.commit_group;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(at[4]), "r"(at[3]), "r"(at[2]), "r"(at[1]), "r"(at[0]) : "memory");
}

// Until the boxes that this thread stored have left shared memory.
__device__ __forceinline__ void wait_for_stored_boxes() {
  JAXCONV_SM90("cp.async.bulk.wait_group.read 0;" :: : "memory");
}

// Orders this thread's writes to shared memory before the TMA's copies after the next barrier.
__device__ __forceinline__ void publish_to_tma() {
  JAXCONV_SM90("fence.proxy.async.shared::cta;" :: : "memory");
}

}  // namespace jaxconv::cuda
