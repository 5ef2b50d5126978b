// The tensor-core engine for large 2-D depthwise kernels.
#include <algorithm>
#include <climits>

#include "conv/depthwise/banded/kernel.h"
#include "device/cuda/device.h"
#include "device/cuda/partial_sums.h"

namespace jaxconv::conv {
namespace banded {
namespace {

// Below this, transposing costs more than the tensor cores save.
constexpr int kLeastTaps = 13 * 13;
constexpr int kBlocksPerMultiprocessor = 2;

std::string refusal(const Pass& pass) {
  const Geometry& g = pass.geometry;
  if (!g.is_depthwise() || g.in_channels % kSlab || size_of(pass.dtype) != 2) {
    return concat("takes 16-bit depthwise convs whose channels are a multiple of ", kSlab);
  }
  bool fits = g.rank == 2 && g.taps() >= kLeastTaps;
  for (const Axis& a : g.axes) fits &= a.kernel <= kSide && a.stride == 1 && a.dilation == 1;
  if (!fits)
    return concat("takes dense 2-D windows from ", kLeastTaps, " taps to ", kSide, " a side");
  const int64_t positions = std::max(g.input_positions(), g.output_positions());
  return std::max({positions * g.in_channels, positions * pass.batch, g.kernel_size()}) > INT_MAX
             ? "the tensors are too large"
             : "";
}

int64_t row_bytes(const Pass& pass) { return pass.geometry.kernel_size() * sizeof(float); }

Launch plan(const Pass& pass, int64_t workspace) {
  const cuda::Device device = cuda::planning_device();
  const Geometry& g = pass.geometry;
  Launch l{pass.dtype, pass.writes != Writes::kKernel, pass.writes == Writes::kInput,
           int(g.in_channels)};
  for (int i = 0; i < 2; ++i) {
    const Axis& a = g.axes[1 + i];
    l.source_extent[i] = int(l.flipped ? a.output : a.input);
    l.extent[i] = int(l.flipped ? a.input : a.output);
    l.taps[i] = int(a.kernel);
    l.lead[i] = int(l.flipped ? a.kernel - 1 - a.pad_low : a.pad_low);
    l.tiles[i] = ceil_div(l.extent[i], kSide);
  }
  l.samples_per_instance = int(pass.samples_per_instance());
  const int64_t tiles = l.samples_per_instance * l.tiles[0] * l.tiles[1];
  int64_t parts =
      kBlocksPerMultiprocessor * device.multiprocessors / (l.channels / kSlab * pass.instances);
  if (!l.gathers) {
    const int64_t budget =
        cuda::partial_sum_budget(pass.batch * g.input_size() * size_of(pass.dtype));
    parts = std::min(parts, std::min(workspace, budget) / (row_bytes(pass) * pass.instances));
  }
  l.parts = int(std::clamp<int64_t>(parts, 1, tiles));
  return l;
}

int64_t partial_rows(const Pass& pass, const Launch& l) {
  return l.gathers || l.parts == 1 ? 0 : pass.instances * l.parts;
}

WorkspaceSize workspace(const Pass& pass) {
  return {partial_rows(pass, plan(pass, INT64_MAX)) * row_bytes(pass), 0};
}

std::vector<Plan> plans(const Pass& pass, int64_t workspace_bytes, int) {
  const Launch planned = plan(pass, workspace_bytes);
  auto launch = [pass, planned](const Tensors& tensors, Workspace workspace,
                                const Context& context) {
    Launch l = planned;
    l.source = l.flipped ? tensors.output : tensors.input;
    l.partner = tensors.output;
    l.result = l.flipped ? tensors.input : tensors.output;
    l.kernel = tensors.kernel;
    const int64_t rows = partial_rows(pass, l);
    if (rows) l.partial_sums = workspace.take<float>(rows * pass.geometry.kernel_size());
    run(l, pass.instances, context);
    if (rows) cuda::finish_sums({{l.partial_sums, rows, pass.kernel(l.kernel)}}, context);
  };
  return {{"depthwise-banded", launch}};
}

}  // namespace
}  // namespace banded

extern const Engine kBandedEngine{.name = "depthwise-banded",
                                  .refusal = banded::refusal,
                                  .workspace = banded::workspace,
                                  .plans = banded::plans};

}  // namespace jaxconv::conv
