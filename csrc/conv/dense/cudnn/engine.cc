// Fits a pass to what cuDNN runs well: one instance at a time, with an "oki" kernel.
#include <climits>
#include <cmath>

#include "conv/costs.h"
#include "conv/dense/cudnn/graph.h"
#include "conv/dense/cudnn/transpose.h"
#include "device/cuda/device.h"
#include "runtime/memory.h"

namespace jaxconv::conv {
namespace {

// cuDNN's fastest plans split sums: up to a 256 x 128 tile of floats for each multiprocessor, and
// some flags.
constexpr int64_t kTileElements = 256 * 128, kFlagBytes = 512 << 10;
// Only an output of few tiles leaves multiprocessors idle unless its sums are split. Larger ones
// are where inference needs the most memory.
constexpr int64_t kMostSplitWaves = 4, kUnsplitWorkspaceBytes = 128 << 10;
// A bare plan rarely beats a fused one by a whole pass over the result.
constexpr int kBarePlansBesideFused = 3;
// Tensor cores want this many channels; cuDNN pads copies in its workspace otherwise.
constexpr int kChannelAlignment = 8;
constexpr int kMostSlowGroupChannels = 16;
constexpr int kUsualChannels = 64, kLeastUsualPositions = 2048, kMostUsualStride = 2;
// Fitted to its best plans on an H100.
constexpr int kTileColumns = 128;
constexpr double kSlowdown = 1.15, kUnusualSlowdown = 1.2, kExactSlowdown = 10,
                 kStartMicroseconds = 5;

bool is_exact(const Pass& pass) { return pass.dtype == DType::kFloat32 && !pass.numerics.tf32; }

int64_t kernel_bytes(const Pass& pass) { return pass.geometry.kernel_size() * size_of(pass.dtype); }

bool is_pointwise(const Geometry& g) {
  return g.groups == 1 && g.taps() * g.strides() == 1 &&
         g.input_positions() == g.output_positions() &&
         std::all_of(g.axes, g.axes + kMaxRank, [](const Axis& a) { return a.pad_low == 0; });
}

// With channels first, cuDNN transposes the tensors of any other pass, which XLA does sooner.
bool is_matrix_product(const Pass& pass) {
  const Geometry& g = pass.geometry;
  return is_pointwise(g) && g.is_aligned(pass.dtype) &&
         g.input_positions() % kChannelAlignment == 0;
}

// Whether the first plan of cuDNN's heuristics is to be trusted for its speed. Of other layers, it
// is several times slower than the implicit-GEMM engine's as often as it is faster.
bool is_usual(const Pass& pass) {
  const Geometry& g = pass.geometry;
  return g.group_inputs() % kUsualChannels == 0 && g.group_outputs() % kUsualChannels == 0 &&
         pass.samples_per_instance() * g.output_positions() >= kLeastUsualPositions &&
         std::all_of(g.axes, g.axes + kMaxRank,
                     [](const Axis& a) { return a.stride <= kMostUsualStride; });
}

Pass one_instance(Pass pass) {
  pass.batch = pass.samples_per_instance();
  pass.instances = 1;
  Geometry& g = pass.geometry;
  g.layout = KernelLayout::kOki;
  for (Axis& axis : g.axes) {
    // More plans take even padding, so use it where the difference is never read.
    Axis even = axis;
    even.pad_high = axis.pad_low;
    if (even.windows() == axis.output) axis = even;
  }
  if (g.planar) {  // Its positions are all alike.
    const int64_t positions = g.input_positions();
    g.axes[0] = g.axes[1] = {}, g.axes[2] = {positions, positions}, g.rank = 1;
  }
  // A depth that no window spans is more batch, and 2-D has the better plans.
  if (Axis& depth = g.axes[0]; depth.kernel * depth.stride == 1 && depth.input == depth.output) {
    pass.batch *= std::exchange(depth, {}).input;
    g.rank = lesser(g.rank, 2);
  }
  return pass;
}

std::string refusal(const Pass& pass) {
  if (pass.dtype == DType::kFloat64) return "does not take float64";
  const Geometry& g = pass.geometry;
  const int64_t largest = greater(
      pass.samples_per_instance() * greater(g.input_size(), g.output_size()), g.kernel_size());
  if (largest > INT_MAX) return concat("a tensor of ", largest, " elements is too large");
  if (g.planar && !is_matrix_product(pass)) return "takes channels first only for a 1x1 window";
  return cudnn_load_error();
}

bool absorbs(const Pass& pass) {
  const Epilogue& e = pass.epilogue;
  const int relu = e.program.name == Activation::kRelu ? Epilogue::kActivation : 0;
  return e && e.has_only(Epilogue::kBias | Epilogue::kResidual | relu) &&
         (!e.bias || e.bias.dtype == pass.dtype) && pass.writes == Writes::kOutput &&
         pass.instances == 1;
}

// With one tap, other layouts are the same as "oki".
bool is_oki(const Geometry& g) {
  return g.layout == KernelLayout::kOki || (g.taps() == 1 && g.pitches().input == 1);
}

// A pointwise layer's "kio" kernel is the "oki" one of the layer that runs the other way.
bool is_mirrored(const Pass& pass) {
  return !is_oki(pass.geometry) && is_pointwise(pass.geometry) && !absorbs(pass);
}

Pass mirrored(Pass pass) {
  std::swap(pass.geometry.in_channels, pass.geometry.out_channels);
  if (pass.writes != Writes::kKernel)
    pass.writes = pass.writes == Writes::kInput ? Writes::kOutput : Writes::kInput;
  pass.geometry.layout = KernelLayout::kOki, pass.epilogue = {};
  return pass;
}

bool transposes_kernel(const Pass& pass) { return !is_oki(pass.geometry) && !is_mirrored(pass); }

// A fused plan always adds a bias, which is zeros if the call has none.
int64_t zeros_bytes(const Pass& pass) {
  if (!absorbs(pass) || pass.epilogue.bias) return 0;
  return round_up(pass.geometry.out_channels * size_of(pass.dtype), kWorkspaceAlignment);
}

// Where its kernels for Hopper do not apply, as under long strides, cuDNN's others want room for a
// copy of the kernel and of the data. They get none, since the fallback is faster than those.
WorkspaceSize workspace(const Pass& pass) {
  if (is_mirrored(pass)) return workspace(mirrored(pass));
  const Geometry& g = pass.geometry;
  auto padded_copy = [&](int64_t positions, int64_t channels) -> int64_t {
    if (channels % kChannelAlignment == 0 && !(g.planar && pass.writes == Writes::kKernel))
      return 0;
    return positions * round_up(channels, kChannelAlignment) * size_of(pass.dtype);
  };
  const int64_t padded_kernel = round_up(g.out_channels, kChannelAlignment) * g.taps() *
                                round_up(g.group_inputs(), kChannelAlignment) * size_of(pass.dtype);
  const int64_t wave = cuda::planning_device().multiprocessors * kTileElements;
  const bool is_unsplit = pass.writes == Writes::kOutput &&
                          pass.samples_per_instance() * g.output_size() > kMostSplitWaves * wave;
  const int64_t split_sums = wave * sizeof(float) + kFlagBytes;
  return {(is_unsplit ? kUnsplitWorkspaceBytes : split_sums) + zeros_bytes(pass) +
              (transposes_kernel(pass) ? kernel_bytes(pass) : 0) +
              (padded_kernel > kernel_bytes(pass) ? padded_kernel : 0),
          padded_copy(g.input_positions(), g.in_channels) +
              padded_copy(g.output_positions(), g.out_channels)};
}

void run_instances(const Pass& pass, const Plan& plan, Tensors tensors, Workspace workspace,
                   const Context& context) {
  const Geometry& g = pass.geometry;
  void* oki = transposes_kernel(pass) ? workspace.take(kernel_bytes(pass)) : nullptr;
  if (plan.absorbs && zeros_bytes(pass)) {
    void* zeros = workspace.take(zeros_bytes(pass));
    fill(zeros, 0, zeros_bytes(pass), context);
    tensors.epilogue.bias = {zeros, pass.dtype, 1, pass.batch, g.out_channels};
  }
  Geometry as_oki = g;
  as_oki.layout = KernelLayout::kOki;
  auto advance = [&](void*& pointer, int64_t elements) {
    pointer = static_cast<char*>(pointer) + elements * size_of(pass.dtype);
  };
  for (int64_t i = 0; i < pass.instances; ++i) {
    if (oki && pass.writes != Writes::kKernel) {
      transpose_kernel(g, tensors.kernel, as_oki, oki, pass.dtype, context);
    }
    plan.launch({tensors.input, oki ? oki : tensors.kernel, tensors.output, tensors.epilogue},
                workspace, context);
    if (oki && pass.writes == Writes::kKernel) {
      transpose_kernel(as_oki, oki, g, tensors.kernel, pass.dtype, context);
    }
    advance(tensors.input, pass.samples_per_instance() * g.input_size());
    advance(tensors.kernel, g.kernel_size());
    advance(tensors.output, pass.samples_per_instance() * g.output_size());
  }
}

// Some of cuDNN 9.19's plans accept uneven padding and then return wrong values. Others multiply
// several groups as one matrix, so that a NaN spreads, or turn a float16 infinity into a number. A
// fused ReLU may do that to a NaN. And some truncate float32 to TF32, where others round it.
Trust trust_in(const Pass& pass, bool activates) {
  const Geometry& g = pass.geometry;
  if (g.per_axis(&Axis::pad_low) != g.per_axis(&Axis::pad_high)) return Trust::kMayBeWrong;
  const bool is_plain = pass.dtype == DType::kBFloat16 || is_exact(pass);
  return activates || g.groups > 1 || !is_plain ? Trust::kUsuallyRight : Trust::kFull;
}

// It has no fast plans for narrow groups, and pads few channels to many times their size.
bool is_slow(const Pass& pass) {
  const Geometry& g = pass.geometry;
  const bool has_slow_groups = g.groups > 1 && (g.narrower_side() <= kMostSlowGroupChannels ||
                                                !g.is_aligned(pass.dtype) || is_exact(pass));
  return has_slow_groups || g.narrower_side() < kChannelAlignment;
}

double estimate(const Pass& pass) {
  if (is_slow(pass)) return INFINITY;
  const Geometry& g = pass.geometry;
  const int64_t columns = pass.writes == Writes::kInput ? g.group_inputs() : g.group_outputs();
  // wgmma cannot transpose TF32, as a kernel's gradient needs.
  const double tf32 = pass.writes == Writes::kKernel ? 4 : 2;
  const double per_product = size_of(pass.dtype) == 2 ? 1 : is_exact(pass) ? kExactSlowdown : tf32;
  const double products =
      products_of(pass) * per_product * round_up(columns, kTileColumns) / columns;
  const double busy = greater(bytes_of(pass) / kBytesPerMicrosecond,
                              kSlowdown * products / kProductsPerMicrosecond);
  const double copies =
      !g.is_aligned(pass.dtype) * cost_of_moving(2 * bytes_of(pass)) +
      transposes_kernel(pass) * pass.instances * cost_of_moving(2.0 * kernel_bytes(pass));
  return busy * (is_usual(pass) ? 1 : kUnusualSlowdown) + copies +
         pass.instances * kStartMicroseconds;
}

// Where tensor cores may be used, the plans without them are last resorts. They include the
// "grouped direct" kernels, which can take a thousand times as long as the hardware needs.
std::vector<Plan> build(const Pass& pass, int64_t workspace_bytes, int limit, bool is_last_resort,
                        const std::string& name = "") {
  if (is_mirrored(pass)) {
    std::vector<Plan> plans = build(mirrored(pass), workspace_bytes, limit, is_last_resort, name);
    for (Plan& plan : plans) {
      plan.launch = [launch = plan.launch](const Tensors& t, Workspace workspace,
                                           const Context& context) {
        launch({t.output, t.kernel, t.input}, workspace, context);
      };
    }
    return plans;
  }
  const bool on_tensor_cores = !is_last_resort && !is_exact(pass);
  if (transposes_kernel(pass)) workspace_bytes -= round_up(kernel_bytes(pass), kWorkspaceAlignment);
  Pass bare = one_instance(pass);
  std::vector<Plan> plans;
  if (absorbs(pass) && (name.empty() || name.rfind(kFusedCudnn, 0) == 0))
    plans = cudnn_plans(bare, workspace_bytes - zeros_bytes(pass), limit, on_tensor_cores, name);
  bare.epilogue = {};
  const int more = plans.empty() ? limit : limit > 1 ? kBarePlansBesideFused : 0;
  if (more) {
    for (Plan& plan : cudnn_plans(bare, workspace_bytes, more, on_tensor_cores, name))
      plans.push_back(std::move(plan));
  }
  for (Plan& plan : plans) {
    plan.is_last_resort |= !is_usual(pass);
    plan.trust = trust_in(bare, plan.absorbs && pass.epilogue.activates());
    plan.launch = [pass, single = plan](const Tensors& tensors, Workspace workspace,
                                        const Context& context) {
      run_instances(pass, single, tensors, workspace, context);
    };
  }
  return plans;
}

template <bool kIsLastResort>
std::vector<Plan> plans(const Pass& pass, int64_t workspace_bytes, int limit) {
  return build(pass, workspace_bytes, limit, kIsLastResort);
}

template <bool kIsLastResort>
std::vector<Plan> plans_named(const Pass& pass, int64_t workspace_bytes, const std::string& name) {
  return build(pass, workspace_bytes, 1, kIsLastResort, name);
}

}  // namespace

extern const Engine kCudnnEngine{.name = "cudnn",
                                 .refusal = refusal,
                                 .workspace = workspace,
                                 .plans = plans<false>,
                                 .plans_named = plans_named<false>,
                                 .absorbs = absorbs,
                                 .estimate = estimate,
                                 .channels = Channels::kEither,
                                 .is_usual = is_usual};
extern const Engine kCudnnWithoutTensorCores{
    .name = "cudnn",
    .refusal = refusal,
    .workspace = workspace,
    .plans = plans<true>,
    .plans_named = plans_named<true>,
    .absorbs = absorbs,
    .estimate = [](const Pass&) -> double { return INFINITY; },
    .is_usual = is_usual};

}  // namespace jaxconv::conv
