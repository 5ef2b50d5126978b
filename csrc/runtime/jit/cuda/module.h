// A header's kernels, compiled at run time, for one device.
#pragma once

#include <future>
#include <map>

#include "device/cuda/device.h"
#include "runtime/jit/compiler.h"

namespace jaxconv::jit {

class Module {
 public:
  // For the current device. The first request starts to compile it in the background, so that
  // a program's kernels compile side by side. It is never unloaded, since CUDA graphs may hold it.
  static Module& of(const Source& source);

  // Waits for the compiler.
  void launch(const char* name, const cuda::Grid& grid, const Context& context,
              const void* argument);

 private:
  void* handle_of(const char* name);

  std::shared_future<std::string> machine_code_;
  std::mutex mutex_;
  void* library_ = nullptr;
  std::map<std::string, void*, std::less<>> handles_;
};

}  // namespace jaxconv::jit
