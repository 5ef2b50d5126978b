// The parts of kCudaBackend. See Backend for their contracts.
#pragma once

#include "conv/engine.h"

namespace jaxconv::conv {

void finish_forward_on_cuda(const Problem&, void* z, const Context&);
void start_backward_on_cuda(const Problem&, void* dz, Workspace, const Context&);
WorkspaceSize start_backward_workspace_on_cuda(const Problem&);
std::vector<float> time_plans_on_cuda(const Pass&, const std::vector<Plan>&,
                                      int64_t workspace_bytes, const Context&);
std::optional<bool> audit_on_cuda(const Pass&, const Plan&, int64_t workspace_bytes,
                                  const Context&);

}  // namespace jaxconv::conv
