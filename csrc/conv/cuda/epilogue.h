// Bias and activation around an engine that fuses neither. See Backend for the contracts.
#pragma once

#include "conv/engine.h"

namespace jaxconv::conv {

void finish_forward_on_cuda(const Problem& problem, void* z, const Context& context);
void start_backward_on_cuda(const Problem& problem, void* dz, Workspace workspace,
                            const Context& context);
WorkspaceSize start_backward_workspace_on_cuda(const Problem& problem);

}  // namespace jaxconv::conv
