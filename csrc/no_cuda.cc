// Stands in for everything CUDA in a build without it.
#include "common/cuda/services.h"
#include "conv/backend.h"
#include "conv/cudnn/library.h"
#include "norm/engine.h"

namespace jaxconv {
namespace {

constexpr const char* kMissing =
    "jaxconv was built without CUDA; reinstall it with JAXCONV_CUDA=ON";

// Converts to a pointer to a function of any signature.
constexpr auto kFails = [](auto...) -> void { fail(kMissing); };

}  // namespace

std::pair<int, int> cuda::versions() { return {0, 0}; }

void cuda::fill(void*, int, int64_t, const Context&) { fail(kMissing); }

void cuda::keep_while_captured(std::shared_ptr<const void>, const Context&) { fail(kMissing); }

const norm::Engine norm::kCudaEngine{[](const Problem&) { return Selection{{}, kMissing, {}}; },
                                     kFails};

namespace conv {

static std::string refusal(const Pass&) { return kMissing; }

extern const Engine kBandedEngine{"banded", refusal, nullptr, nullptr};
extern const Engine kDepthwiseEngine{"depthwise", refusal, nullptr, nullptr};
extern const Engine kNarrowEngine{"narrow", refusal, nullptr, nullptr};
extern const Engine kCudaPlanarEngine{"planar", refusal, nullptr, nullptr};
extern const Engine kCudnnEngine{"cudnn", refusal, nullptr, nullptr};
extern const Engine kCudaDirectEngine{"direct", refusal, nullptr, nullptr};

const Backend kCudaBackend{[]() -> int { fail(kMissing); }, kFails, kFails, nullptr, nullptr};

int64_t load_cudnn(const std::vector<std::string>&) { return 0; }

}  // namespace conv
}  // namespace jaxconv
