#pragma once

#include "conv/engine.h"

namespace jaxconv::conv {

// See Backend::audit.
std::optional<bool> audit_on_cuda(const Pass& pass, const Plan& plan, int64_t workspace_bytes,
                                  const Context& context);

}  // namespace jaxconv::conv
