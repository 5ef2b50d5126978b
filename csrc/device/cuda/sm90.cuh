// Named wrappers for Hopper's instructions. Only for NVRTC, and for sm_90a.
#pragma once

#include "device/cuda/numeric.cuh"

namespace jaxconv::cuda {

// E4M3. It rounds to nearest, and saturates.
struct Float8 {
  char bits;

  static __device__ __forceinline__ uint32_t quad(float a, float b, float c, float d) {
    uint32_t all;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(all)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return all;
  }
};

// An mbarrier, in shared memory. Each *phase* ends once it has had its arrivals and their bytes.
class Barrier {
 public:
  __device__ __forceinline__ void initialise(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives once this thread's cp.async copies so far have landed.
  __device__ __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  // A whole warp arrives once, and has the TMA copy bytes that the phase then waits for.
  __device__ __forceinline__ void arrive_with_copy(void* shared, const void* global, int bytes) {
    asm volatile(
        "{ .reg .pred one; elect.sync _|one, 0xffffffff;"
        " @one mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;"
        " @one cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%1], [%2], %3, [%0]; }" ::"r"(address()),
        "r"(shared_address(shared)), "l"(global), "r"(bytes)
        : "memory");
  }

  // Until the end of the phase with that parity. A new barrier counts as having ended an odd one.
  // With a time limit, in nanoseconds, the warp sleeps instead of spinning.
  __device__ __forceinline__ void wait(int parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], "
        "%1, 10000000;"
        " @!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

 private:
  __device__ __forceinline__ uint32_t address() const { return shared_address(this); }

  uint64_t state_;
};

// One of the block's hardware barriers, for some of its warps. Number 0 is __syncthreads().
struct NamedBarrier {
  int number, threads;

  __device__ __forceinline__ void sync() const {
    asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
  }

  __device__ __forceinline__ bool all(bool holds) const {
    int result;
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %3, 0; bar.red.and.pred p, %1, %2, p; selp.b32 %0, 1, 0, "
        "p; }"
        : "=r"(result)
        : "r"(number), "r"(threads), "r"(int(holds))
        : "memory");
    return __all_sync(kAllLanes, result);  // which tells the compiler that all agree
  }
};

// A warpgroup trades registers with the others. Its threads were launched with kOld each.
template <int kOld, int kNew>
__device__ __forceinline__ void set_registers() {
  if constexpr (kNew > kOld) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kNew));
  if constexpr (kNew < kOld) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kNew));
}

// Of two pairs of float16, half by half. The signs mean nothing, and a NaN loses.
__device__ __forceinline__ uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
  asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Orders ordinary writes to shared memory before its use by wgmma and the TMA.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace jaxconv::cuda
