// The driver's functions are looked up, so that the module needs no driver to load.
#pragma once

#include <cuda.h>

#include "device/cuda/device.h"

#define JAXCONV_DRIVER(name, ...)                                                                 \
  do {                                                                                            \
    static const auto function = reinterpret_cast<decltype(&name)>(cuda::driver_function(#name)); \
    const CUresult status = function(__VA_ARGS__);                                                \
    require(status == CUDA_SUCCESS, #name " failed with status ", int(status));                   \
  } while (false)

namespace jaxconv::cuda {

inline void* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr), name);
  require(function, "the driver lacks ", name);
  return function;
}

}  // namespace jaxconv::cuda
