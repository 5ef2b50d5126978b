#include "device/cuda/partial_sums.h"
#include "norm/cuda/tiling.h"

namespace jaxconv::norm {
namespace {

constexpr int kMostPerAxis = 1 << 30;  // Indices along an axis are 32-bit.

std::string refusal(const Problem& p) {
  if (p.dtype == DType::kFloat64) return "the CUDA kernels do not take float64";
  if (greater(p.batch, greater(p.channels, p.positions)) > kMostPerAxis) {
    return concat("the batch, the channels and the positions may each number at most ",
                  kMostPerAxis);
  }
  return "";
}

CallPlan plan(const Problem& p) {
  if (std::string reason = refusal(p); !reason.empty()) return {{}, reason, {}};
  const std::optional<Tiling> tiling = choose_tiling(p, cuda::kNominalDevice, INT64_MAX);
  if (!tiling) return {{}, concat(p.group_channels(), " channels per group are too many"), {}};
  return {{"team"}, "", {0, ceil_div(workspace_bytes(p, *tiling), p.batch)}};
}

void run(const Problem& p, Workspace workspace, const Context& context) {
  const std::string reason = refusal(p);
  require(reason.empty(), reason);
  const std::optional<Tiling> tiling = choose_tiling(p, cuda::current_device(), workspace.bytes());
  require(bool(tiling), "no tiling for ", p.group_channels(),
          " channels per group fits this GPU and a workspace of ", workspace.bytes(), " bytes");
  run_tiled(p, *tiling, workspace, context);
}

}  // namespace

void run_tiled(const Problem& p, const Tiling& tiling, Workspace workspace,
               const Context& context) {
  auto* mailbox = reinterpret_cast<double2*>(workspace.take(workspace_bytes(p, tiling)));
  if (!p.backward) return launch_forward({p, tiling, mailbox, nullptr, nullptr, nullptr}, context);

  const int64_t rows = partial_rows(p, tiling);
  float* unused = reinterpret_cast<float*>(mailbox + mailbox_entries(p, tiling));
  auto sums_for = [&](const Parameter& gradient) -> cuda::PartialSums {
    if (!gradient) return {};
    return {std::exchange(unused, unused + rows * p.channels), rows, gradient};
  };
  const auto scale = sums_for(p.dscale), bias = sums_for(p.dbias);
  const auto input_bias = sums_for(p.dinput_bias);
  launch_backward({p, tiling, mailbox, scale.data, bias.data, input_bias.data}, context);
  cuda::finish_sums({scale, bias, input_bias}, context);
}

const Engine kCudaEngine{plan, run};

}  // namespace jaxconv::norm
