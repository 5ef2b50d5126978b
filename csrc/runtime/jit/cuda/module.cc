#include "runtime/jit/cuda/module.h"

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <thread>

#include "device/cuda/driver.h"
#include "device/cuda/services.h"
#include "runtime/lru_cache.h"
#include "runtime/site.h"

namespace jaxconv::jit {
namespace {

// That no call holds. A loaded one takes about 0.3 MB of the host, and comes back from the disk.
constexpr size_t kIdleModules = 1024;

using Key = std::pair<Source, int>;

struct Registry {
  std::mutex mutex;
  // A model may ask for hundreds at once. They take their turns in order, one for each core.
  std::deque<std::packaged_task<std::string()>> waiting;
  unsigned workers = 0;
  std::condition_variable worker_ended;
  LruCache<Key, Module> modules;
};

// Never destroyed: the driver may unload first. A forked child has none of the workers, and may
// find the lock taken, so it starts afresh.
Registry& registry() {
  static Registry* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new Registry; });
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
std::future<std::string> enqueue(const Source& source, int architecture) {
  Registry& r = registry();
  auto& task = r.waiting.emplace_back([=] { return compile(source, architecture); });
  if (r.workers < greater(std::thread::hardware_concurrency(), 1u))
    std::thread(work).detach(), ++r.workers;
  return task.get_future();
}

std::shared_ptr<void> load(const std::string& machine_code) {
  static const auto unload =
      reinterpret_cast<decltype(&cuLibraryUnload)>(cuda::driver_function("cuLibraryUnload"));
  CUlibrary library;
  JAXCONV_DRIVER(cuLibraryLoadData, &library, machine_code.data(), nullptr, nullptr, 0, nullptr,
                 nullptr, 0);
  return {library, unload};
}

}  // namespace

std::shared_ptr<Module> Module::of(const Source& source) {
  const int architecture = cuda::planning_device().architecture;
  const std::lock_guard lock(registry().mutex);
  return registry().modules.get({source, architecture}, [&] {
    return std::make_shared<Module>(enqueue(source, architecture));
  });
}

void start_compiling(const Source& source) {
  Module::of(source);
  std::vector<std::shared_ptr<Module>> evicted;  // unloaded outside the lock
  const std::lock_guard lock(registry().mutex);
  evicted = registry().modules.evict(kIdleModules);
}

void stop_compiling() {
  std::unique_lock lock(registry().mutex);
  registry().waiting.clear();
  registry().worker_ended.wait(lock, [] { return registry().workers == 0; });
}

int64_t module_count() {
  const std::lock_guard lock(registry().mutex);
  return registry().modules.size();
}

void* Module::handle_of(const char* name) {
  const cuda::Device device = cuda::current_device();
  const std::lock_guard lock(mutex_);
  void*& handle = handles_[{name, device.ordinal}];
  if (handle) return handle;
  if (!library_) library_ = load(machine_code_.get()), machine_code_ = {};
  CUkernel kernel;
  JAXCONV_DRIVER(cuLibraryGetKernel, &kernel, static_cast<CUlibrary>(library_.get()), name);
  JAXCONV_DRIVER(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                 device.shared_bytes_per_block(1), kernel, device.ordinal);
  return handle = kernel;
}

void Module::launch(const char* name, const cuda::Grid& grid, const Context& context,
                    const void* argument) {
  if (context.belongings)
    context.belongings->get<Module>({intptr_t(this)}, [&] { return shared_from_this(); });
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
