#include "norm/engine.h"

namespace jaxconv::norm {
namespace {

const Engine& engine_for(const Problem& p, Platform platform) {
  if (platform == Platform::kCuda) return kCudaEngine;
  const bool has_steps = p.epilogue.program.size || p.prologue.activates();
  return has_steps || p.is_interleaved() ? kCpuReferenceEngine : kCpuEngine;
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

// On an H100. The kernels exchange their sums once, and a batch norm reads again what has left the
// chip by then.
template <bool kIsBackward>
double cost(const Call& call) {
  constexpr double kBytesPerMicrosecond = 2.5e6, kExchangeMicroseconds = 8, kBytesOnChip = 45e6;
  constexpr double kInstructionsPerMicrosecond = 18e6;  // that the norm's own leave free
  const Problem p = parse_problem(call, kIsBackward);
  const double x = double(p.batch) * p.positions * p.channels * size_of(p.dtype);
  const bool is_batch_norm = p.batch == 1 && p.groups == p.channels;
  const bool walks_back = is_batch_norm && (p.dx || (!kIsBackward && call.find("y")));
  double bytes = walks_back * greater(x * (1 + kIsBackward) - kBytesOnChip, 0.0);
  for (const Buffer& buffer : call.signature.buffers) bytes += buffer.bytes();
  // Most kernels visit each element twice.
  const double instructions = 2 * instructions_of(p.prologue.program, false) +
                              kIsBackward * instructions_of(p.prologue.derivative, true);
  return kExchangeMicroseconds +
         greater(bytes / kBytesPerMicrosecond,
                 x / size_of(p.dtype) * instructions / kInstructionsPerMicrosecond);
}

}  // namespace

extern const Target kForward{
    "jaxconv_group_norm_forward", plan<false>, run<false>, prepare<false>, no_epoch, cost<false>};
extern const Target kBackward{
    "jaxconv_group_norm_backward", plan<true>, run<true>, prepare<true>, no_epoch, cost<true>};

}  // namespace jaxconv::norm
