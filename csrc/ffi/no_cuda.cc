// Stands in for everything CUDA in a build without it.
#if !JAXCONV_CUDA

#include "conv/backend.h"
#include "conv/dense/cudnn/graph.h"
#include "device/cuda/services.h"
#include "norm/engine.h"
#include "pool/problem.h"
#include "runtime/jit/nvrtc.h"

namespace jaxconv {
namespace {

constexpr const char* kMissing =
    "jaxconv was built without CUDA; reinstall it with JAXCONV_CUDA=ON";

// Converts to a pointer to a function of any signature.
constexpr auto kFails = [](auto...) -> void { fail(kMissing); };

}  // namespace

const int cuda::kBuiltVersion = 0;
int cuda::driver_version() { return 0; }
std::vector<int> cuda::built_architectures() { return {}; }
int cuda::current_ordinal() { fail(kMissing); }
bool cuda::is_capturing(const Context&) { fail(kMissing); }
uint64_t cuda::stream_id(const Context&) { fail(kMissing); }
void cuda::despite_capture(const std::function<void()>&) { fail(kMissing); }
void cuda::load_kernels_of(const std::function<void(void*)>&) { fail(kMissing); }
void cuda::copy(void*, const void*, int64_t, const Context&) { fail(kMissing); }
void cuda::fill(void*, int, int64_t, const Context&) { fail(kMissing); }
void jit::look_for_nvrtc(std::vector<std::string>) {}
std::string jit::nvrtc_version() { return ""; }
jit::Compiled jit::run_nvrtc(const std::string&, const std::vector<std::string>&) {
  fail(kMissing);
}
void jit::start_compiling(const Source&) { fail(kMissing); }
void jit::stop_compiling() {}
int64_t jit::module_count() { return 0; }
void pool::run_on_cuda(const Problem&, const Context&) { fail(kMissing); }

const norm::Engine norm::kCudaEngine{[](const Problem&) { return CallPlan{{}, kMissing, {}}; },
                                     kFails};

namespace conv {

static const Engine kNoEngine{"cuda", [](const Pass&) -> std::string { return kMissing; }};
const Backend kCudaBackend{{},     &kNoEngine, cuda::current_ordinal, [] { return std::string(); },
                           kFails, kFails};

int64_t load_cudnn(const std::vector<std::string>&) { return 0; }

}  // namespace conv
}  // namespace jaxconv

#endif
