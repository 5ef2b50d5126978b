// cuDNN's graph API, with all its ceremony kept behind one function.
#pragma once

#include "conv/engine.h"

namespace jaxconv::conv {

// Why cuDNN could not be loaded; empty if it was, or if nobody has tried.
std::string cudnn_load_error();

// Plans for a pass with one kernel instance in the "oki" layout. They do its epilogue, if it has
// one.
std::vector<Plan> cudnn_plans(const Pass& pass, int64_t workspace_bytes, int limit);

}  // namespace jaxconv::conv
