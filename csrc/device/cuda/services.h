// What code that also builds without CUDA asks of it.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "device/context.h"

namespace jaxconv::cuda {

// Of this build and of the driver, as 1000 * major + 10 * minor; 0 for what is missing.
extern const int kBuiltVersion;
int driver_version();

// No device is reported as having more than this, if it is set before the first call.
inline int most_capability = INT32_MAX, most_shared_bytes = INT32_MAX;
inline int most_multiprocessors = INT32_MAX;

// If set, it is told the symbol of every kernel that is launched.
inline std::atomic<void (*)(const char*)> launch_observer = nullptr;

int current_ordinal();

// Whether the stream's work goes into a CUDA graph.
bool is_capturing(const Context& context);

// On the current device. It may be called, and let go of, during a capture.
std::shared_ptr<char> allocate(int64_t bytes);

void copy(void* to, const void* from, int64_t bytes, const Context& context);
void fill(void* data, int byte, int64_t bytes, const Context& context);

}  // namespace jaxconv::cuda
