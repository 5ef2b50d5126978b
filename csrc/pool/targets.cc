#include "pool/problem.h"

namespace jaxconv::pool {
namespace {

// A thread reads its taps one after the other. With many of them, it takes enough threads to fill
// the GPU to hide that.
constexpr int kManyTaps = 16, kEnoughThreads = 100'000;

std::string slowness(const Problem& p, Platform platform, bool has_choice) {
  if (p.vector() == 1) return "its channels are not whole 16-byte vectors";
  if (platform == Platform::kCpu) return has_choice ? "" : "only a maximum's gradient gains";
  const bool is_idle = p.output_vectors() < kEnoughThreads;
  return is_idle && p.geometry.taps() > kManyTaps ? "it has few windows, and large ones" : "";
}

template <bool kIsBackward>
CallPlan plan(const Call& call, Destination to) {
  const Problem p = parse_problem(call, kIsBackward);
  if (std::string reason = refusal(p, to.platform); !reason.empty()) return {{}, reason};
  return {{"windows"}, slowness(p, to.platform, call.find("choice"))};
}

template <bool kIsBackward>
void run(const Call& call, const Context& context) {
  const Problem p = parse_problem(call, kIsBackward);
  const std::string reason = refusal(p, context.platform);
  require(reason.empty(), reason);
  (context.platform == Platform::kCuda ? run_on_cuda : run_on_cpu)(p, context);
}

void prepare(const Call&, const Context&) {}

}  // namespace

extern const Target kForward{"jaxconv_pool_forward", plan<false>, run<false>, prepare};
extern const Target kBackward{"jaxconv_pool_backward", plan<true>, run<true>, prepare};

}  // namespace jaxconv::pool
