// The driver's functions are looked up, so that the module needs no driver to load.
#pragma once

#include <cuda.h>

#include "device/cuda/device.h"

#define JAXCONV_DRIVER(name, ...)                                                                 \
  do {                                                                                            \
    static const auto function = reinterpret_cast<decltype(&name)>(cuda::driver_function(#name)); \
    const CUresult status = function(__VA_ARGS__);                                                \
    if (status != CUDA_SUCCESS) cuda::fail_in_driver(#name, status);                              \
  } while (false)

namespace jaxconv::cuda {

inline void* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr), name);
  require(function, "the driver lacks ", name);
  return function;
}

[[noreturn]] inline void fail_in_driver(const char* name, CUresult status) {
  const char* text = nullptr;
  reinterpret_cast<decltype(&cuGetErrorString)>(driver_function("cuGetErrorString"))(status, &text);
  fail(name, " failed with status ", int(status), ": ", text ? text : "unknown error");
}

}  // namespace jaxconv::cuda
