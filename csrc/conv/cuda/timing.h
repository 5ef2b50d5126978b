#pragma once

#include "conv/engine.h"

namespace jaxconv::conv {

// See Backend::time_plans.
std::vector<float> time_plans_on_cuda(const Pass& pass, const std::vector<Plan>& plans,
                                      int64_t workspace_bytes, const Context& context);

}  // namespace jaxconv::conv
