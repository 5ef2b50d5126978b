#include "conv/backend.h"

#include "conv/cuda/audit.h"
#include "conv/cuda/epilogue.h"
#include "conv/cuda/scratch.h"
#include "conv/cuda/timing.h"
#include "device/cuda/services.h"

namespace jaxconv::conv {

const Backend kCudaBackend{cuda::current_ordinal,  finish_forward_on_cuda,
                           start_backward_on_cuda, start_backward_workspace_on_cuda,
                           Scratch::fits,          time_plans_on_cuda,
                           audit_on_cuda};

}  // namespace jaxconv::conv
