#include "conv/cuda/backend.h"

#include "conv/backend.h"
#include "conv/cuda/scratch.h"
#include "device/cuda/services.h"

namespace jaxconv::conv {

extern const Engine kBandedEngine, kDepthwiseEngine, kCudaPlanarEngine, kGemmEngine, kCudnnEngine,
    kCudaReferenceEngine;

const Backend kCudaBackend{
    {&kBandedEngine, &kDepthwiseEngine, &kCudaPlanarEngine, &kGemmEngine, &kCudnnEngine},
    &kCudaReferenceEngine,
    cuda::current_ordinal,
    finish_forward_on_cuda,
    start_backward_on_cuda,
    start_backward_workspace_on_cuda,
    Scratch::fits,
    time_plans_on_cuda,
    audit_on_cuda};

}  // namespace jaxconv::conv
