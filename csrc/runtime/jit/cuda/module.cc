#include "runtime/jit/cuda/module.h"

#include <condition_variable>
#include <deque>
#include <thread>

#include "device/cuda/driver.h"
#include "device/cuda/services.h"

namespace jaxconv::jit {
namespace {

using Key = std::tuple<std::string, std::vector<int>, int>;

struct Registry {
  std::mutex mutex;
  // A model may ask for hundreds at once. They take their turns in order, one for each core.
  std::deque<std::packaged_task<std::string()>> waiting;
  unsigned workers = 0;
  std::condition_variable worker_ended;
  std::map<Key, std::shared_future<std::string>> by_architecture;
  std::map<Key, Module> by_device;
};

Registry& registry() {
  static Registry* instance = [] {
    // NVRTC must not be torn down while it compiles a kernel that never ran.
    std::atexit([] {
      std::unique_lock lock(registry().mutex);
      registry().waiting.clear();
      registry().worker_ended.wait(lock, [] { return registry().workers == 0; });
    });
    return new Registry;
  }();
  return *instance;
}

void work() {
  Registry& r = registry();
  std::unique_lock lock(r.mutex);
  for (; !r.waiting.empty(); lock.lock()) {
    auto task = std::move(r.waiting.front());
    r.waiting.pop_front();
    lock.unlock();
    task();
  }
  --r.workers;
  r.worker_ended.notify_all();
}

// The registry must be locked.
std::shared_future<std::string> enqueue(const Source& source, int architecture) {
  Registry& r = registry();
  auto& task = r.waiting.emplace_back([=] { return compile(source, architecture); });
  if (r.workers < greater(std::thread::hardware_concurrency(), 1u))
    std::thread(work).detach(), ++r.workers;
  return task.get_future();
}

}  // namespace

Module& Module::of(const Source& source) {
  const cuda::Device device = cuda::current_device();
  const std::lock_guard lock(registry().mutex);
  const auto [entry, is_new] =
      registry().by_device.try_emplace({source.header, source.constants, device.ordinal});
  if (!is_new) return entry->second;
  auto& code = registry().by_architecture[{source.header, source.constants, device.architecture}];
  if (!code.valid()) code = enqueue(source, device.architecture);
  entry->second.machine_code_ = code;
  return entry->second;
}

void start_compiling(const Source& source) { Module::of(source); }

void* Module::handle_of(const char* name) {
  const std::lock_guard lock(mutex_);
  if (const auto found = handles_.find(name); found != handles_.end()) return found->second;
  if (!library_) {
    JAXCONV_DRIVER(cuLibraryLoadData, reinterpret_cast<CUlibrary*>(&library_),
                   machine_code_.get().data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  }
  const cuda::Device device = cuda::current_device();
  CUkernel kernel;
  JAXCONV_DRIVER(cuLibraryGetKernel, &kernel, static_cast<CUlibrary>(library_), name);
  JAXCONV_DRIVER(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                 device.shared_bytes_per_block(1), kernel, device.ordinal);
  return handles_[name] = kernel;
}

void Module::launch(const char* name, const cuda::Grid& grid, const Context& context,
                    const void* argument) {
  CUlaunchAttribute attributes[2]{};
  CUlaunchConfig config{grid.checked_blocks(), 1, 1, unsigned(grid.threads), 1, 1};
  config.sharedMemBytes = grid.shared_bytes, config.hStream = cuda::stream_of(context);
  config.attrs = attributes;
  auto add = [&](CUlaunchAttributeID id) -> CUlaunchAttributeValue& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].value;
  };
  if (grid.cooperative) add(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1;
  if (grid.overlaps)
    add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
        .programmaticStreamSerializationAllowed = 1;
  JAXCONV_DRIVER(cuLaunchKernelEx, &config, static_cast<CUfunction>(handle_of(name)),
                 const_cast<void**>(&argument), nullptr);
  if (const auto observe = cuda::launch_observer.load()) observe(name);
}

}  // namespace jaxconv::jit
