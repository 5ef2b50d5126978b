// A kernel that is compiled at run time, for one device.
#pragma once

#include <future>

#include "device/cuda/device.h"
#include "runtime/jit/compiler.h"

namespace jaxconv::jit {

class Kernel {
 public:
  // For the current device. The first request starts to compile it on a thread of its own, so that
  // a program's kernels compile side by side. It is never unloaded, since CUDA graphs may hold it.
  static Kernel& of(const Source& source);

  // Waits for the compiler.
  void launch(const cuda::Grid& grid, const Context& context, const void* argument);

 private:
  std::string name_;
  std::shared_future<std::string> machine_code_;
  std::mutex mutex_;
  void* handle_ = nullptr;
};

}  // namespace jaxconv::jit
