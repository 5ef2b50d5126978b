#include "conv/cuda/backend.h"

#include "conv/backend.h"
#include "conv/planner.h"
#include "device/cuda/device.h"
#include "device/cuda/services.h"

namespace jaxconv::conv {

extern const Engine kBandedEngine, kDepthwiseEngine, kCudaPlanarEngine, kGemmEngine,
    kTailoredEngine, kCudnnEngine, kCudnnWithoutTensorCores, kCudaReferenceEngine;

static void compile(const Problem& problem) {
  jit::check(cuda::current_device().architecture);
  for (const auto& source : plan_call(problem, {Platform::kCuda}).kernels)
    jit::start_compiling(source);
}

static int device_model() {
  const cuda::Device device = cuda::current_device();
  return device.architecture << 16 | device.multiprocessors;
}

const Backend kCudaBackend{{&kBandedEngine, &kDepthwiseEngine, &kCudaPlanarEngine, &kGemmEngine,
                            &kTailoredEngine, &kCudnnEngine, &kCudnnWithoutTensorCores},
                           &kCudaReferenceEngine,
                           cuda::current_ordinal,
                           device_model,
                           finish_forward_on_cuda,
                           start_backward_on_cuda,
                           start_backward_workspace_on_cuda,
                           compile,
                           Scratch::fits,
                           time_plans_on_cuda,
                           audit_on_cuda};

}  // namespace jaxconv::conv
