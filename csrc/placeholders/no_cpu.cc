// Stands in for the CPU kernels.
#include "conv/backend.h"
#include "norm/engine.h"

namespace jaxconv {
namespace {

constexpr const char* kMissing = "jaxconv has no CPU kernels";
constexpr auto kFails = [](auto...) -> void { fail(kMissing); };

}  // namespace

const norm::Engine norm::kCpuEngine{[](const Problem&) { return Selection{{}, kMissing, {}}; },
                                    kFails};

namespace conv {

extern const Engine kCpuDirectEngine{"direct", [](const Pass&) { return std::string(kMissing); },
                                     nullptr, nullptr};
const Backend kCpuBackend{[] { return 0; }, kFails, kFails, nullptr, nullptr};

}  // namespace conv
}  // namespace jaxconv
