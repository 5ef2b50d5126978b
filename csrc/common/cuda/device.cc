#include "common/cuda/device.h"

#include <climits>
#include <cstdlib>

#include "common/arithmetic.h"

namespace jaxconv::cuda {

Device current_device() {
  int ordinal;
  check(cudaGetDevice(&ordinal), "cudaGetDevice");
  auto attribute = [&](cudaDeviceAttr which) {
    int value;
    check(cudaDeviceGetAttribute(&value, which, ordinal), "cudaDeviceGetAttribute");
    return value;
  };
  Device device{ordinal, attribute(cudaDevAttrMultiProcessorCount),
                attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
                10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                    attribute(cudaDevAttrComputeCapabilityMinor)};
  static const int pretended = atoi(getenv("JAXCONV_GPU_CAPABILITY") ?: "");
  if (pretended == 80 || pretended == 86) {
    device.capability = pretended;
    device.shared_bytes = lesser(device.shared_bytes, (pretended == 80 ? 164 : 100) * 1024);
  }
  // Without machine code for it, Hopper runs the PTX for sm_80.
  if (!JAXCONV_HAS_SM90 && device.capability == 90) device.capability = 80;
  return device;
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
  cudaLaunchAttribute attribute{};
  if (grid.cooperative) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  } else {
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{
      dim3(unsigned(grid.blocks)), dim3(grid.threads), size_t(grid.shared_bytes),
      stream_of(context),          &attribute,         grid.cooperative || grid.overlaps};
  check(cudaLaunchKernelExC(&config, kernel, &argument), "kernel launch");
}

}  // namespace jaxconv::cuda
