// cuDNN is loaded at run time, so that JAX's copy is shared and the module imports without it.
#pragma once

#include <string>
#include <vector>

namespace jaxconv::conv {

// Loads the first of `paths` that works, and returns its version. If none does it returns 0, and
// the engine refuses every pass. Until this is called, the engine assumes that cuDNN will be there.
int64_t load_cudnn(const std::vector<std::string>& paths);

}  // namespace jaxconv::conv
