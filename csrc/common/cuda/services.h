// What code that also builds without CUDA asks of it.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "common/context.h"

namespace jaxconv::cuda {

// Of this build and of the driver, as 1000 * major + 10 * minor; 0 for what is missing.
std::pair<int, int> versions();

void fill(void* data, int byte, int64_t bytes, const Context& context);

// If the stream is under capture, its CUDA graph shares `object`. The graph lets go where CUDA must
// not be called, so it must not be the last owner.
void keep_while_captured(std::shared_ptr<const void> object, const Context& context);

}  // namespace jaxconv::cuda
