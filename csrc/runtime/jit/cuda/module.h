// A header's kernels, compiled at run time, for one architecture.
#pragma once

#include <future>
#include <map>
#include <memory>

#include "device/cuda/device.h"
#include "runtime/jit/compiler.h"

namespace jaxconv::jit {

class Module : public std::enable_shared_from_this<Module> {
 public:
  // For the current device. The first request starts to compile it in the background, so that
  // a program's kernels compile side by side. Once nothing holds it, it may be unloaded.
  static std::shared_ptr<Module> of(const Source& source);

  // For a plan, which outlives its programs and must not keep their kernels loaded. This makes the
  // first request, and its result each later one.
  static auto on_demand(Source source) {
    of(source);
    return [source = std::move(source)] { return of(source); };
  }

  explicit Module(std::future<std::string> machine_code) : machine_code_(machine_code.share()) {}

  // Waits for the compiler. The running call then holds the module, since CUDA graphs may need it.
  void launch(const char* name, const cuda::Grid& grid, const Context& context,
              const void* argument);

 private:
  void* handle_of(const char* name);

  std::mutex mutex_;
  std::shared_future<std::string> machine_code_;  // until it is loaded
  std::shared_ptr<void> library_;
  std::map<std::pair<std::string, int>, void*> handles_;  // by name and device
};

}  // namespace jaxconv::jit
