// Runs the threads of windows.h on the GPU. Neighbours in a warp have neighbouring channels.
#include "device/cuda/device.h"
#include "device/cuda/numeric.cuh"
#include "pool/windows.h"

namespace jaxconv::pool {
namespace {

constexpr int kThreads = 256;

template <class T, int kSize>
struct Memory {
  static constexpr int kVector = kSize;
  using Real = float;
  using Values = cuda::Floats<kSize>;
  using Choices =
      std::conditional_t<kSize == 8, uint64_t, std::conditional_t<kSize == 4, uint32_t, uint8_t>>;
  static_assert(sizeof(Choices) == kSize);

  static JAXCONV_KERNEL_INLINE Values load(const void* from, int64_t index) {
    return cuda::load<kSize>(static_cast<const T*>(from) + index * kSize);
  }
  static JAXCONV_KERNEL_INLINE void store(void* to, int64_t index, const Values& values) {
    cuda::store(static_cast<T*>(to) + index * kSize, values);
  }
  static JAXCONV_KERNEL_INLINE uint64_t load_choices(const void* from, int64_t index) {
    return static_cast<const Choices*>(from)[index];
  }
  static JAXCONV_KERNEL_INLINE void store_choices(void* to, int64_t index, uint64_t choices) {
    static_cast<Choices*>(to)[index] = Choices(choices);
  }
};

template <class OneThread>
__global__ void __launch_bounds__(kThreads) pool_windows(const __grid_constant__ Windows windows) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index < windows.count) OneThread(windows, index).run();
}

}  // namespace

void run_on_cuda(const Problem& p, const Context& context) {
  const Windows windows(p);
  cuda::with_dtype(p.dtype, [&](auto element) {
    with_thread<Memory, typename decltype(element)::Type>(p, [&](auto thread) {
      cuda::launch(pool_windows<typename decltype(thread)::Type>,
                   {ceil_div(windows.count, kThreads), kThreads}, context, windows);
    });
  });
}

}  // namespace jaxconv::pool
