// Implicit GEMM that is compiled for the layer at hand, and so takes any geometry in either layout.
#include <climits>

#include "conv/dense/implicit_gemm/cut.h"

namespace jaxconv::conv {
namespace implicit_gemm {
namespace {

constexpr int kMostExtent = 1 << 24;
constexpr int64_t kMostPartialSumBytes = 16 << 20;
// Faster cuts have more zeros in their packed weights than the smallest.
constexpr int kPackingSlack = 3, kLeastSlackBytes = 1 << 20, kMostSlackBytes = 16 << 20;
// A tile leaves a row of sums for the neighbours, so it may not have fewer positions than this.
constexpr int kLeastSummedRows = 48;
// Each costs most of a second to compile. The best estimate is 5% off the fastest on average, and
// the better of two that differ enough 2%. For a pass of 10 µs, that is not worth having. One of
// 250 µs is worth a third.
constexpr int kPlansToCompile = 3, kPlanDistance = 4, kLeastTimedCycles = 18000,
              kLongCycles = 440000;
// A wide layer that is too large for cuDNN is left to XLA, which has Hopper's larger instructions.
constexpr int kWideChannels = 64;

std::string refusal(const Pass& pass) {
  const Geometry& g = pass.geometry;
  if (pass.dtype == DType::kFloat64) return "does not take float64";
  if (!jit::is_available()) return "needs NVRTC";
  if (pass.neighbours.prologue.normalises && g.groups > 1) return "normalises only one group";
  int64_t padded = greater(g.in_channels, g.out_channels), maps = pass.batch;
  for (const Axis& a : g.axes) {
    if (std::max({a.reach(), a.stride, a.dilation, a.pad_low}) > kMostExtent)
      return "the window is too large";
    padded = lesser(padded * lesser(a.pad_low + a.input + a.pad_high + a.stride, INT_MAX), INT_MAX);
    maps = lesser(maps * a.dilation, INT_MAX);
  }
  const int64_t positions = pass.batch * greater(g.input_positions(), g.output_positions());
  if (std::max({padded, maps, positions, pass.instances * g.kernel_size()}) > INT_MAX / 2)
    return "the tensors are too large";
  if (g.narrower_side() > kWideChannels &&
      pass.batch * greater(g.input_size(), g.output_size()) > INT_MAX)
    return "leaves wide layers of this size to XLA";
  return window_fits(pass) ? "" : "the window does not fit in shared memory";
}

WorkspaceSize workspace(const Pass& pass) {
  const Geometry& g = pass.geometry;
  if (pass.writes == Writes::kKernel) {
    const int64_t row_bytes = pass.instances * g.kernel_size() * sizeof(float);
    const int64_t parts =
        lesser(kMostPartialSumBytes / row_bytes, 16 * cuda::kNominalDevice.multiprocessors);
    return {parts > 1 ? parts * row_bytes : 0, 0};
  }
  const int64_t least = least_packed_bytes(pass);
  const bool writes_input = pass.writes == Writes::kInput;
  const int64_t positions = writes_input ? g.input_positions() : g.output_positions();
  const int64_t rows = pass.instances * pass.runs_per_instance() *
                       (ceil_div(pass.samples_per_run() * positions, kLeastSummedRows) + 1);
  const int64_t sums = rows * (writes_input ? g.in_channels : g.out_channels) *
                       pass.neighbours.partial_floats() * sizeof(float);
  return {
      least + std::clamp<int64_t>(kPackingSlack * least, kLeastSlackBytes, kMostSlackBytes) + sums,
      0};
}

std::vector<Rated<Cut>> worth_compiling(const Pass& pass, int64_t workspace_bytes, int limit) {
  if (workspace_bytes == kAsNeeded) workspace_bytes = workspace(pass).fixed;
  auto cuts = cuts_for(pass, cuda::planning_device(), workspace_bytes,
                       lesser(limit, kPlansToCompile), kPlanDistance);
  if (cuts.empty()) return cuts;
  const int worth = 1 + (cuts[0].cycles >= kLeastTimedCycles) + (cuts[0].cycles >= kLongCycles);
  cuts.resize(lesser(int(cuts.size()), worth));
  return cuts;
}

}  // namespace
}  // namespace implicit_gemm

extern const Engine kImplicitGemmEngine =
    with_cuts<implicit_gemm::worth_compiling>({.name = "implicit-gemm",
                                               .refusal = implicit_gemm::refusal,
                                               .workspace = implicit_gemm::workspace,
                                               .absorbs = implicit_gemm::absorbs,
                                               .channels = Channels::kEither});

}  // namespace jaxconv::conv
