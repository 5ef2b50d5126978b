// Hopper's implicit GEMM for wide layers: warp-specialised, persistent, and compiled for the layer.
#include <algorithm>

#include "conv/dense/wgmma/cut.h"

namespace jaxconv::conv {
namespace wgmma {
namespace {

// With fewer on a side of a group, most of its products would be of zeros.
constexpr int kLeastChannels = 16;
// Taps and phases are listed in the kernel's constant memory.
constexpr int kMostTaps = 1024, kMostPhases = 64, kMostReach = 1 << 20;
constexpr int64_t kMostPartialSumBytes = 24 << 20;
// Each costs a second to compile. The second is timed if its estimate is this close.
constexpr int kPlansToCompile = 2;
constexpr double kSlowestWorthTiming = 1.03;

std::vector<Rated<Cut>> worth_compiling(const Pass& pass, int64_t workspace_bytes, int limit) {
  if (pass.writes == Writes::kKernel)
    workspace_bytes = lesser(workspace_bytes, kMostPartialSumBytes);
  auto cuts = cuts_for(pass, cuda::planning_device(), workspace_bytes,
                       pass.numerics.tunes() ? lesser(limit, kPlansToCompile) : 1);
  while (!cuts.empty() && cuts.back().cycles > kSlowestWorthTiming * cuts[0].cycles)
    cuts.pop_back();
  return cuts;
}

bool is_hopper() { return cuda::planning_device().capability == 90; }

std::string refusal(const Pass& pass) {
  const Geometry& g = pass.geometry;
  if (!is_hopper()) return "needs Hopper";
  if (size_of(pass.dtype) != 2 && (pass.dtype != DType::kFloat32 || !pass.numerics.tf32))
    return "takes 16-bit floats, and float32 at TF32's precision";
  if (g.narrower_side() < kLeastChannels || !g.is_aligned(pass.dtype))
    return concat("takes groups of at least ", kLeastChannels,
                  " channels, in whole 16-byte vectors");
  if (!jit::is_available()) return "needs NVRTC";
  if (const int step = kStepBytes / (pass.in_fp8() ? 1 : 2); g.head_channels() % step)
    return concat("takes a join behind a multiple of ", step, " channels");
  // A consumer's warps share a position's channels, so dx would need a barrier for each stretch.
  if (pass.neighbours.prologue.normalises &&
      (pass.neighbours.x || pass.in_fp8() || g.groups > 1 || g.in_channels > kRowBytes / 2))
    return concat("normalises up to ", kRowBytes / 2,
                  " channels of one group, for y or dw in 16 bits");
  int64_t padded = pass.batch;
  for (const Axis& a : g.axes) {
    if (std::max({a.reach(), a.pad_low, a.stride}) > kMostReach) return "the window is too large";
    padded = lesser(padded * lesser(a.pad_low + a.input + a.pad_high + a.stride, INT_MAX), INT_MAX);
  }
  if (g.taps() > kMostTaps || g.strides() > kMostPhases)
    return concat("takes up to ", kMostTaps, " taps, and strides whose product is at most ",
                  kMostPhases);
  const bool fits = std::max(padded, pass.instances * g.kernel_size()) < INT_MAX / 4 &&
                    g.wider_side() * g.groups < kMostReach &&
                    (!g.head || g.join_period() < INT_MAX);
  return fits ? "" : "the tensors are too large";
}

WorkspaceSize workspace(const Pass& pass) {
  // A symbolic batch is planned as one sample, and more would be split into more parts.
  if (pass.writes == Writes::kKernel && pass.batch == 1) return {kMostPartialSumBytes, 0};
  int64_t bytes = 0;
  for (const Rated<Cut>& rated : worth_compiling(pass, kAsNeeded, kPlansToCompile))
    bytes = greater(bytes, rated.cut.workspace_bytes());
  return {bytes, pass.in_fp8() * int64_t(sizeof(uint32_t))};
}

}  // namespace
}  // namespace wgmma

extern const Engine kWgmmaEngine = with_cuts<wgmma::worth_compiling>(
    {.name = "wgmma",
     .refusal = wgmma::refusal,
     .workspace = wgmma::workspace,
     .absorbs = [](const Pass& pass) { return pass.epilogue.has_only(Epilogue::kAll); },
     .has_fp8 = [] { return wgmma::is_hopper() && jit::is_available(); },
     .standardises = true});

}  // namespace jaxconv::conv
