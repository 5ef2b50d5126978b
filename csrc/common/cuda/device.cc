#include "common/cuda/device.h"

#include <climits>
#include <cstdlib>
#include <set>

#include "common/arithmetic.h"
#include "common/cuda/services.h"

namespace jaxconv::cuda {

std::pair<int, int> versions() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  return {CUDART_VERSION, driver};
}

void fill(void* data, int byte, int64_t bytes, const Context& context) {
  check(cudaMemsetAsync(data, byte, bytes, stream_of(context)), "cudaMemsetAsync");
}

void keep_while_captured(std::shared_ptr<const void> object, const Context& context) {
  using Kept = std::shared_ptr<const void>;
  cudaStreamCaptureStatus status;
  cudaGraph_t graph;
  check(cudaStreamGetCaptureInfo(stream_of(context), &status, nullptr, &graph),
        "cudaStreamGetCaptureInfo");
  if (status != cudaStreamCaptureStatusActive) return;
  cudaUserObject_t owner;
  const auto release = [](void* kept) { delete static_cast<Kept*>(kept); };
  check(cudaUserObjectCreate(&owner, new Kept(std::move(object)), release, 1,
                             cudaUserObjectNoDestructorSync),
        "cudaUserObjectCreate");
  check(cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove),
        "cudaGraphRetainUserObject");
}

static Device describe(int ordinal) {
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

Device current_device() {
  thread_local Device last{-1};
  int ordinal;
  check(cudaGetDevice(&ordinal), "cudaGetDevice");
  if (ordinal != last.ordinal) last = describe(ordinal);
  return last;
}

// Always to the maximum, so that threads which launch different sizes cannot undo each other.
static void raise_shared_memory_limit(const void* kernel) {
  thread_local std::set<std::pair<const void*, int>> raised;
  const Device device = current_device();
  if (raised.count({kernel, device.ordinal})) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             device.shared_bytes_per_block(1)),
        "raising the shared-memory limit");
  raised.insert({kernel, device.ordinal});
}

void launch_untyped(const void* kernel, const Grid& grid, const Context& context, void* argument) {
  constexpr int kSharedBytesWithoutOptIn = 48 * 1024;
  require(grid.blocks <= INT_MAX, "the problem needs ", grid.blocks, " blocks; CUDA allows ",
          INT_MAX);
  if (grid.shared_bytes > kSharedBytesWithoutOptIn) raise_shared_memory_limit(kernel);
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
