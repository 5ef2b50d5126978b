#include "norm/engine.h"

namespace jaxconv::norm {
namespace {

const Engine& engine_for(const Problem& p, Platform platform) {
  if (platform == Platform::kCuda) return kCudaEngine;
  return p.epilogue.program.size ? kCpuReferenceEngine : kCpuEngine;
}

template <bool kIsBackward>
CallPlan plan(const Call& call, Destination destination) {
  const Problem problem = parse_problem(call, kIsBackward);
  return engine_for(problem, destination.platform).plan(problem);
}

template <bool kIsBackward>
void run(const Call& call, const Context& context) {
  const Problem problem = parse_problem(call, kIsBackward);
  try {
    engine_for(problem, context.platform).run(problem, call.workspace(), context);
  } catch (const std::exception& error) {
    fail("the ", kIsBackward ? "backward" : "forward", " pass failed: ", error.what(),
         "\nTo reproduce:\n", reproduction(problem));
  }
}

template <bool kIsBackward>
void prepare(const Call& call, const Context& context) {
  const Problem problem = parse_problem(call, kIsBackward);
  if (const auto compile = engine_for(problem, context.platform).compile) compile(problem);
}

}  // namespace

extern const Target kForward{"jaxconv_group_norm_forward", plan<false>, run<false>, prepare<false>};
extern const Target kBackward{"jaxconv_group_norm_backward", plan<true>, run<true>, prepare<true>};

}  // namespace jaxconv::norm
