#include "common/cuda/device.h"

#include <climits>

namespace jaxconv::cuda {

Device current_device() {
  int ordinal;
  check(cudaGetDevice(&ordinal), "cudaGetDevice");
  auto attribute = [&](cudaDeviceAttr which) {
    int value;
    check(cudaDeviceGetAttribute(&value, which, ordinal), "cudaDeviceGetAttribute");
    return value;
  };
  return {ordinal, attribute(cudaDevAttrMultiProcessorCount),
          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          10 * attribute(cudaDevAttrComputeCapabilityMajor) +
              attribute(cudaDevAttrComputeCapabilityMinor)};
}

void launch_untyped(const void* kernel, const Grid& grid, const Context& context, void* argument) {
  constexpr int kSharedBytesWithoutOptIn = 48 * 1024;
  require(grid.blocks <= INT_MAX, "the problem needs ", grid.blocks, " blocks; CUDA allows ",
          INT_MAX);
  if (grid.shared_bytes > kSharedBytesWithoutOptIn) {
    // Always the maximum, so that threads which launch different sizes cannot undo each other.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               current_device().shared_bytes_per_block(1)),
          "raising the shared-memory limit");
  }
  cudaLaunchAttribute cooperative{};
  cooperative.id = cudaLaunchAttributeCooperative;
  cooperative.val.cooperative = 1;
  const cudaLaunchConfig_t config{
      dim3(unsigned(grid.blocks)), dim3(grid.threads), size_t(grid.shared_bytes),
      stream_of(context),          &cooperative,       grid.cooperative ? 1u : 0u};
  check(cudaLaunchKernelExC(&config, kernel, &argument), "kernel launch");
}

}  // namespace jaxconv::cuda
