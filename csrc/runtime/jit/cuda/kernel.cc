#include "runtime/jit/cuda/kernel.h"

#include <map>

#include "device/cuda/driver.h"
#include "device/cuda/services.h"

namespace jaxconv::jit {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::pair<std::string, int>, std::shared_future<std::string>> by_architecture;
  std::map<std::pair<std::string, int>, Kernel> by_device;
};

Registry& registry() {
  static Registry* instance = [] {
    // NVRTC must not be torn down while it compiles a kernel that never ran.
    std::atexit([] {
      const std::lock_guard lock(registry().mutex);
      for (const auto& [key, code] : registry().by_architecture) code.wait();
    });
    return new Registry;
  }();
  return *instance;
}

}  // namespace

Kernel& Kernel::of(const Source& source) {
  const cuda::Device device = cuda::current_device();
  std::string key = source.header;
  for (const std::string& definition : source.definitions) key += " " + definition;
  const std::lock_guard lock(registry().mutex);
  auto& code = registry().by_architecture[{key, device.architecture}];
  if (!code.valid()) code = std::async(std::launch::async, compile, source, device.architecture);
  const auto [entry, is_new] = registry().by_device.try_emplace({key, device.ordinal});
  if (is_new) entry->second.name_ = source.kernel, entry->second.machine_code_ = code;
  return entry->second;
}

void Kernel::launch(const cuda::Grid& grid, const Context& context, const void* argument) {
  if (const std::lock_guard lock(mutex_); !handle_) {
    const cuda::Device device = cuda::current_device();
    CUlibrary library;
    CUkernel kernel;
    JAXCONV_DRIVER(cuLibraryLoadData, &library, machine_code_.get().data(), nullptr, nullptr, 0,
                   nullptr, nullptr, 0);
    JAXCONV_DRIVER(cuLibraryGetKernel, &kernel, library, name_.c_str());
    JAXCONV_DRIVER(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                   device.shared_bytes_per_block(1), kernel, device.ordinal);
    handle_ = kernel;
  }
  JAXCONV_DRIVER(cuLaunchKernel, static_cast<CUfunction>(handle_), grid.checked_blocks(), 1, 1,
                 grid.threads, 1, 1, grid.shared_bytes, cuda::stream_of(context),
                 const_cast<void**>(&argument), nullptr);
  if (const auto observe = cuda::launch_observer.load()) observe(name_.c_str());
}

}  // namespace jaxconv::jit
