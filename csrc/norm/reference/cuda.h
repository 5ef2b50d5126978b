#pragma once

#include "norm/engine.h"

namespace jaxconv::norm {

int64_t reference_workspace_bytes(const Problem& problem);

// It borrows what the workspace lacks.
void run_reference_on_cuda(const Problem& problem, Workspace workspace, const Context& context);

}  // namespace jaxconv::norm
