#include "norm/problem.h"

namespace jaxconv::norm {
namespace {

const Engine& engine_for(Platform p) { return p == Platform::kCuda ? kCudaEngine : kCpuEngine; }

template <bool kIsBackward>
CallPlan plan(const Call& call, Destination destination) {
  return engine_for(destination.platform).plan(parse_problem(call, kIsBackward));
}

template <bool kIsBackward>
void run(const Call& call, const Context& context) {
  const Problem problem = parse_problem(call, kIsBackward);
  try {
    engine_for(context.platform).run(problem, call.workspace(), context);
  } catch (const std::exception& error) {
    fail("the ", kIsBackward ? "backward" : "forward", " pass failed: ", error.what(),
         "\nTo reproduce:\n", reproduction(problem));
  }
}

template <bool kIsBackward>
void prepare(const Call& call, const Context& context) {
  if (const auto compile = engine_for(context.platform).compile)
    compile(parse_problem(call, kIsBackward));
}

}  // namespace

extern const Target kForward{"jaxconv_group_norm_forward", plan<false>, run<false>, prepare<false>};
extern const Target kBackward{"jaxconv_group_norm_backward", plan<true>, run<true>, prepare<true>};

}  // namespace jaxconv::norm
