#include "conv/cuda/backend.h"

#include "conv/backend.h"
#include "conv/cuda/neighbours.h"
#include "conv/dense/cudnn/graph.h"
#include "conv/planner.h"
#include "device/cuda/driver.h"
#include "device/cuda/services.h"
#include "runtime/jit/nvrtc.h"

namespace jaxconv::conv {

extern const Engine kDepthwiseEngine, kWgmmaEngine, kImplicitGemmEngine, kCudnnEngine,
    kCudnnWithoutTensorCores, kCudaReferenceEngine;

static void compile(const Problem& problem) {
  jit::check(cuda::current_device().architecture);
  for (const auto& source : plan_call(problem, {Platform::kCuda}).kernels)
    jit::start_compiling(source);
}

static std::string setting() {
  const cuda::Device d = cuda::current_device();
  char name[256];
  JAXCONV_DRIVER(cuDeviceGetName, name, sizeof(name), d.ordinal);
  return concat(name, " ",
                to_tuple({d.architecture, d.capability, d.multiprocessors, d.shared_bytes}),
                " CUDA ", cuda::kBuiltVersion, " cuDNN ", load_cudnn({"libcudnn.so.9"}), " NVRTC ",
                jit::is_available() ? jit::nvrtc_version() : "none");
}

const Backend kCudaBackend{{&kDepthwiseEngine, &kWgmmaEngine, &kImplicitGemmEngine, &kCudnnEngine,
                            &kCudnnWithoutTensorCores},
                           &kCudaReferenceEngine,
                           cuda::current_ordinal,
                           setting,
                           finish_forward_on_cuda,
                           start_backward_on_cuda,
                           start_backward_workspace_on_cuda,
                           run_apart_on_cuda,
                           epilogue_source,
                           compile,
                           Scratch::fits,
                           time_plans_on_cuda,
                           audit_on_cuda};

}  // namespace jaxconv::conv
