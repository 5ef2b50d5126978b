// Small groups go to the register kernel, batch norms to the batch-norm kernel, and all others to
// the cooperative kernels. Without NVRTC, the reference runs.
#include "device/cuda/services.h"
#include "norm/cuda/batch/launch.h"
#include "norm/cuda/cooperative/launch.h"
#include "norm/cuda/registers/launch.h"
#include "norm/reference/cuda.h"

namespace jaxconv::norm {
namespace {

constexpr int kMostPerAxis = 1 << 30;  // Indices along an axis are 32-bit.
// A subgrid's fixed cost for each sample makes it slower than XLA on so many samples that are so
// small.
constexpr int kManySamples = 1024, kSmallSampleBytes = 8 << 10;
// With narrower accesses, the subgrids are slower than XLA on a batch norm that has channels first.
constexpr int kLeastInterleavedBytes = 16;

std::string refusal(const Problem& p) {
  if (p.dtype == DType::kFloat64) return "the CUDA kernels do not take float64";
  if (greater(p.batch, greater(p.channels, p.positions)) > kMostPerAxis) {
    return concat("the batch, the channels and the positions may each number at most ",
                  kMostPerAxis);
  }
  return "";
}

std::optional<registers::Config> register_config(const Problem& p, const cuda::Device& device,
                                                 int64_t workspace) {
  return registers::beats_cooperative(p) ? registers::choose_config(p, device, workspace)
                                         : std::nullopt;
}

bool has_narrow_runs(const Problem& p) {
  return p.is_interleaved() && vector_size(p) * size_of(p.dtype) < kLeastInterleavedBytes;
}

std::optional<batch::Config> batch_config(const Problem& p, const cuda::Device& device,
                                          int64_t workspace) {
  return p.channels_last || has_narrow_runs(p) ? batch::choose_config(p, device, workspace)
                                               : std::nullopt;
}

CallPlan plan(const Problem& p) {
  if (std::string reason = refusal(p); !reason.empty()) return {{}, reason, {}};
  if (!jit::is_available())
    return {{"reference"},
            "the tuned kernels need NVRTC",
            {0, ceil_div(reference_workspace_bytes(p), p.batch)}};
  const cuda::Device device = cuda::planning_device();
  CallPlan plan;
  auto use = [&](const char* name, const jit::Source& source, int64_t bytes) {
    plan.use(name, {0, ceil_div(bytes, p.batch)}), plan.kernels = {source};
    return plan;
  };
  if (const auto config = register_config(p, device, INT64_MAX))
    return use("norm-registers", config->source(p), config->workspace_bytes);

  const std::optional<Tiling> tiling = choose_tiling(p, device, INT64_MAX);
  if (!tiling) return {{}, concat(p.group_channels(), " channels per group are too many"), {}};
  const int64_t bytes = workspace_bytes(p, *tiling);
  plan.is_captured = !device.has_mps;
  // On another GPU, it may fall to the subgrids, which would be very slow with less workspace.
  if (const auto config = batch_config(p, device, INT64_MAX))
    return use("norm-batch", config->source(p), greater(bytes, config->workspace_bytes));
  if (p.batch > kManySamples && p.positions * p.channels * size_of(p.dtype) < kSmallSampleBytes)
    plan.reason = "its samples are many and small, and the register kernel does not take them";
  if (has_narrow_runs(p)) plan.reason = "each channel's runs of positions are not whole vectors";
  return use("norm-cooperative", cooperative_source(p), bytes);
}

void compile(const Problem& p) {
  jit::check(cuda::current_device().architecture);
  for (const jit::Source& source : plan(p).kernels) jit::start_compiling(source);
}

void run(const Problem& p, Workspace workspace, const Context& context) {
  const std::string reason = refusal(p);
  require(reason.empty(), reason);
  if (!jit::is_available()) return run_reference_on_cuda(p, workspace, context);
  const cuda::Device device = cuda::current_device();
  if (const auto config = register_config(p, device, workspace.bytes()))
    return registers::run(p, *config, workspace, context);
  // Only a program that was lowered elsewhere is captured under MPS. It may be in a conditional.
  const bool is_alone = device.has_mps && cuda::is_capturing(context);
  if (const auto config = batch_config(p, device, is_alone ? 0 : workspace.bytes()))
    return batch::run(p, *config, workspace, context);
  auto tiling = choose_tiling(p, device, workspace.bytes(), {.is_alone = is_alone});
  if (!tiling) tiling = choose_tiling(p, device, workspace.bytes());
  // It may have been planned for another kernel, or another GPU.
  tiling ? run_cooperative(p, *tiling, workspace, context)
         : run_reference_on_cuda(p, workspace, context);
}

}  // namespace

const Engine kCudaEngine{plan, run, compile};

}  // namespace jaxconv::norm
