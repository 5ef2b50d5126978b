#include "device/cuda/device.h"

#include <map>
#include <mutex>
#include <set>

#include "device/arithmetic.h"
#include "device/cuda/services.h"

namespace jaxconv::cuda {

const int kBuiltVersion = CUDART_VERSION;

int driver_version() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  return driver;
}

std::vector<int> built_architectures() { return {JAXCONV_ARCHITECTURES}; }

void fill(void* data, int byte, int64_t bytes, const Context& context) {
  check(cudaMemsetAsync(data, byte, bytes, stream_of(context)), "cudaMemsetAsync");
}

void copy(void* to, const void* from, int64_t bytes, const Context& context) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_of(context)),
        "cudaMemcpyAsync");
}

int current_ordinal() { return current_device().ordinal; }

bool is_capturing(const Context& context) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream_of(context), &status), "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

uint64_t stream_id(const Context& context) {
  unsigned long long id;
  check(cudaStreamGetId(stream_of(context), &id), "cudaStreamGetId");
  return id;
}

void despite_capture(const std::function<void()>& body) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  body();
  cudaThreadExchangeStreamCaptureMode(&mode);
}

// The launches go into a graph that is then dropped. XLA's stream will not do for that, since
// other threads queue work on it. Ours is never destroyed, since cuDNN's handle remembers it.
void load_kernels_of(const std::function<void(void* stream)>& launch) {
  struct Stream {
    std::mutex mutex;
    cudaStream_t handle = nullptr;
  };
  static std::mutex mutex;
  static auto& streams = *new std::map<int, Stream>;
  std::unique_lock finding(mutex);
  Stream& stream = streams[current_ordinal()];
  finding.unlock();

  const std::lock_guard capturing(stream.mutex);
  if (!stream.handle)
    check(cudaStreamCreateWithFlags(&stream.handle, cudaStreamNonBlocking), "cudaStreamCreate");
  check(cudaStreamBeginCapture(stream.handle, cudaStreamCaptureModeRelaxed), "starting a capture");
  launch(stream.handle);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t loaded;
  if (cudaStreamEndCapture(stream.handle, &graph) == cudaSuccess &&
      cudaGraphInstantiate(&loaded, graph) == cudaSuccess)
    cudaGraphExecDestroy(loaded);
  if (graph) cudaGraphDestroy(graph);
  cudaGetLastError();
}

static Device limited(Device device) {
  device.multiprocessors = lesser(device.multiprocessors, most_multiprocessors);
  device.shared_bytes = lesser(device.shared_bytes, most_shared_bytes);
  device.capability = lesser(device.capability, most_capability);
  device.has_mps |= assumes_mps;
  return device;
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
  device.architecture = device.capability;
  device.has_mps = attribute(cudaDevAttrMpsEnabled);
  return limited(device);
}

Device current_device() {
  thread_local Device last{-1};
  int ordinal;
  check(cudaGetDevice(&ordinal), "cudaGetDevice");
  if (ordinal != last.ordinal) last = describe(ordinal);
  return last;
}

Device planning_device() {
  static const bool has_gpu = [] {
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
  }();
  return has_gpu ? current_device() : limited(kNominalDevice);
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
      dim3(grid.checked_blocks()), dim3(grid.threads), size_t(grid.shared_bytes),
      stream_of(context),          &attribute,         grid.cooperative || grid.overlaps};
  check(cudaLaunchKernelExC(&config, kernel, &argument), "kernel launch");
  if (const auto observe = launch_observer.load()) {
    const char* symbol;
    check(cudaFuncGetName(&symbol, kernel), "cudaFuncGetName");
    observe(symbol);
  }
}

}  // namespace jaxconv::cuda
