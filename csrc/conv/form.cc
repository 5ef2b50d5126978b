#include "conv/form.h"

#include <utility>

#include "conv/candidates.h"
#include "conv/costs.h"
#include "conv/fp8.h"

namespace jaxconv::conv {
namespace {

// Tensor cores take channels in multiples of this. Fewer leave them mostly idle.
constexpr int kChannelTile = 8;
// From this many positions per stride, cuDNN's strided kernels lose to a copy and a dense one.
constexpr int kLargeStride = 16;
// Smaller strides are folded in only where the kernel grows by no more than this.
constexpr double kMostTapGrowth = 1.15;
// With this many channels once strides are folded in, and this many outputs, a plain product
// may be worth the copy.
constexpr int kLargeDepth = 128, kLargeColumns = 256;
// The depthwise kernels take this many positions of a line at once.
constexpr int kLeastLine = 16;
// Below this, a dilated line's halo is a small part of the implicit-GEMM engine's tiles.
constexpr int kLargeDilation = 16;
// Moving the kernel once more is worth a pass over a result that is this many times as large.
constexpr int kLeastOutputsPerWeight = 2;
// A kernel of this many bytes bounds a pass that has this many output channels for each window. XLA
// copies the windows tap by tap, up to so many along an axis.
constexpr int kLeastBindingBytes = 4 << 20, kLeastOutputsPerWindow = 2, kMostCopiedTaps = 64;

// Our engines read and write a kernel's taps one by one. Where those lie side by side, that beats a
// transposition only up to this many weights, or on the engine that takes channels first that many.
constexpr int kMostScatteredWeights = 1 << 17, kMostScatteredPlanarWeights = 1 << 19;
// A rewrite that only suits another engine must gain more than the estimates may be off.
constexpr double kLeastGain = 1.15;

// XLA transposes this much more slowly than it copies.
constexpr double kTransposingSlowdown = 1.5;

constexpr Writes kPasses[] = {Writes::kOutput, Writes::kInput, Writes::kKernel};

Writes other_way(Writes writes) {
  return writes == Writes::kInput ? Writes::kOutput : Writes::kInput;
}

// Python crops x instead.
Pass without_negative_padding(Pass pass) {
  for (Axis& a : pass.geometry.axes) {
    a.input = greater(a.input + lesser(a.pad_low, 0) + lesser(a.pad_high, 0), 1);
    a.pad_low = greater(a.pad_low, 0), a.pad_high = greater(a.pad_high, 0),
    a.output = greater(a.output, 1);
  }
  return pass;
}

// Of an input that has been copied with its padding and its repeats.
Pass behind_a_copy(Pass pass) {
  for (Axis& a : pass.geometry.axes) {
    if (a.mode != kZeros)
      a = {a.pad_low + a.input + a.pad_high, a.output, a.kernel, a.stride, a.dilation};
    a.repeats = 1;
  }
  return pass;
}

bool is_invertible(const Geometry& g) {
  return std::all_of(g.axes, g.axes + kMaxRank, [](const Axis& a) { return a.is_invertible(); });
}

// One of the three passes, as the engines will get it.
Pass settled(Pass pass, Writes writes, Platform platform) {
  if (writes == Writes::kInput && !is_invertible(pass.geometry)) pass = behind_a_copy(pass);
  pass.writes = writes, pass.instances = writes == Writes::kKernel ? pass.instances : 1;
  return with_fp8_settled(without_negative_padding(pass), platform);
}

Candidates candidates_of(const Pass& pass, Writes writes, Platform platform = Platform::kCuda) {
  return candidates_for(settled(pass, writes, platform), platform);
}

double cost_of_all_passes(const Pass& pass, Platform platform = Platform::kCuda) {
  double total = 0;
  for (Writes writes : kPasses) total += candidates_of(pass, writes, platform).cost;
  return total;
}

// Of copying a tensor with so many elements in each sample, and its gradient.
double cost_of_copies(const Pass& pass, int64_t elements) {
  return 2 * cost_of_moving(2 * kTransposingSlowdown * pass.batch * elements * size_of(pass.dtype));
}

double cost_of_kernel_copies(const Pass& pass) {
  return 2 * cost_of_moving(2.0 * pass.geometry.kernel_size() * size_of(pass.dtype));
}

bool takes_kio(const Pass& pass) {
  const auto tuned = candidates_of(pass, pass.instances > 1 ? Writes::kKernel : pass.writes).tuned;
  return std::any_of(tuned.begin(), tuned.end(), [](const Engine* e) { return e->takes_kio; });
}

// Whether the cheapest engine for each pass is as fast with strides.
bool all_fold(const Pass& pass) {
  return std::all_of(std::begin(kPasses), std::end(kPasses), [&](Writes writes) {
    const Engine* engine = candidates_of(pass, writes).cheapest();
    return engine && engine->folds;
  });
}

// The fastest engines take only whole vectors of channels. Few channels are left as they are.
Pass with_spare_channels(Pass pass) {
  Geometry& g = pass.geometry;
  if (g.narrower_side() < 2 * kChannelTile) return pass;
  for (int64_t* channels : {&g.in_channels, &g.out_channels})
    *channels = round_up(*channels, g.groups * 16 / size_of(pass.dtype));
  return pass;
}

// With its copies, and the gain that it must make.
double cost_with_spare_channels(const Pass& pass) {
  const Geometry& g = pass.geometry;
  const Pass padded = with_spare_channels(pass);
  const bool pads_input = padded.geometry.in_channels > g.in_channels,
             pads_output = padded.geometry.out_channels > g.out_channels;
  if (!pads_input && !pads_output) return INFINITY;
  return kLeastGain *
         (cost_of_all_passes(padded) + pads_input * cost_of_copies(pass, g.input_size()) +
          pads_output * cost_of_copies(pass, g.output_size()) + cost_of_kernel_copies(pass));
}

bool stays_planar(Pass pass, Platform platform) {
  const double planar = cost_of_all_passes(pass, platform);
  if (!std::isfinite(planar) || platform != Platform::kCuda) return std::isfinite(planar);
  Geometry& g = pass.geometry;
  g.planar = false;
  if (pass.numerics.fp8 == Fp8::kIfWide &&
      (takes_fp8(pass, false, platform) || takes_fp8(pass, true, platform)))
    return false;
  const double last = lesser(cost_of_all_passes(pass), cost_with_spare_channels(pass));
  return planar <
         last + cost_of_copies(pass, g.input_size()) + cost_of_copies(pass, g.output_size());
}

bool absorbs(Pass pass, const Epilogue& epilogue) {
  pass.epilogue = epilogue;
  return is_absorbed(pass, candidates_of(pass, pass.writes));
}

const char* rewrite_of_dilation(const Pass& pass, bool is_depthwise) {
  const Axis& a = pass.geometry.axes[kMaxRank - 1];
  bool applies = pass.writes == Writes::kOutput && pass.geometry.rank == 1 && a.stride == 1;
  for (int64_t n : {a.input, a.pad_low, a.pad_high}) applies &= n >= 0 && n % a.dilation == 0;
  if (!applies || a.dilation == 1) return "";
  if (is_depthwise && a.input < kLeastLine * a.dilation) return "";
  // As channels, the phases each get a kernel gradient, which 16 bits would round before their sum.
  if (is_depthwise) return size_of(pass.dtype) == 2 ? "to columns" : "to channels";
  // cuDNN's kernels for Hopper take only small dilations.
  const bool pays = a.dilation >= kLargeDilation || !takes_kio(pass);
  return pays ? "to columns" : "";
}

Shape blocks_of(const Geometry& g) {
  Shape blocks;
  int64_t positions = 1;
  for (int i = kMaxRank - g.rank; i < kMaxRank; ++i) {
    const Axis& a = g.axes[i];
    const bool folds = g.groups == 1 && a.dilation == 1 && a.kernel >= a.stride;
    positions *= blocks.emplace_back(folds ? a.stride : 1);
  }
  if (g.in_channels < kChannelTile || positions >= kLargeStride) return blocks;
  // Whole strides along the last axis are channels already, so that much costs no copy. It does
  // cost the zero taps that align the windows with them.
  const Axis& a = g.axes[kMaxRank - 1];
  const int64_t taps = round_up(a.kernel, a.stride);
  const int64_t shift = (a.stride - a.pad_low % a.stride) % a.stride;
  const bool is_free =
      a.input % a.stride == 0 && shift + a.kernel <= taps && taps <= kMostTapGrowth * a.kernel;
  std::fill(blocks.begin(), blocks.end() - is_free, 1);
  return blocks;
}

bool gains_by_depth(const Pass& pass, const Shape& blocks, int64_t channels) {
  Pass deep = without_negative_padding(pass);
  Geometry& g = deep.geometry;
  g.in_channels = round_up(channels, kChannelTile);
  for (int i = 0; i < g.rank; ++i) {
    Axis& a = g.axes[kMaxRank - g.rank + i];
    const int64_t taps = ceil_div(a.kernel, blocks[i]);
    if (blocks[i] > 1) a = {a.output + taps - 1, a.output, taps};
  }
  const bool is_free =
      channels == blocks.back() * pass.geometry.in_channels && blocks.back() < kLargeStride;
  const bool moves_kernel =
      !is_free || pass.writes == Writes::kInput || g.kernel_size() != pass.geometry.kernel_size();
  return cost_of_all_passes(deep) + !is_free * cost_of_copies(pass, g.input_size()) +
             moves_kernel * cost_of_kernel_copies(deep) <
         cost_of_all_passes(pass);
}

bool gains_by_spare_channels(const Pass& pass, Form& form) {
  if (cost_with_spare_channels(pass) >= cost_of_all_passes(pass)) return false;
  const Geometry &g = pass.geometry, padded = with_spare_channels(pass).geometry;
  form.spare_channels = padded.group_inputs() - g.group_inputs();
  form.spare_outputs = padded.group_outputs() - g.group_outputs();
  return true;
}

// Where dx cannot be gathered, it is that of the copy either way.
bool gains_by_gathering(const Pass& pass, Destination to) {
  const Pass copied = behind_a_copy(pass);
  const Form form = form_for(copied, to);
  if (to.platform != Platform::kCuda || !form.rewrite.empty() || form.is_matrix_product)
    return false;
  double gain = 0;
  for (Writes writes : kPasses) {
    if (writes == Writes::kInput && !is_invertible(pass.geometry)) continue;
    const double copy = cost_of_copies(pass, copied.geometry.input_size()) / 2;
    gain += candidates_of(copied, writes).cost + (writes != Writes::kKernel) * copy -
            candidates_of(pass, writes).cost;
  }
  return gain > 0;
}

bool is_read_in_place(Geometry g, KernelLayout layout, bool is_planar) {
  g.layout = layout;
  const bool is_scattered = std::abs(g.pitches().tap) == 1 && g.taps() > 1;
  return !is_scattered ||
         g.kernel_size() <= (is_planar ? kMostScatteredPlanarWeights : kMostScatteredWeights);
}

// Rewrites are chosen for a GPU, since a traced program may be lowered for any platform.
void choose_rewrite(Form& form, const Pass& pass, bool on_gpu) {
  const Geometry& g = pass.geometry;
  auto is_folded = [&] { return (on_gpu && form.planar && g.groups == 1) || all_fold(pass); };
  form.rewrite = rewrite_of_dilation(pass, g.is_depthwise() && g.groups > 1);
  const int64_t x_channels = pass.writes == Writes::kInput ? g.out_channels : g.in_channels;
  if (1 < g.groups && g.groups == x_channels && !g.is_depthwise() && !(on_gpu && is_folded()))
    form.rewrite = "repeat channels";

  form.blocks = blocks_of(g);
  int64_t channels = g.in_channels;
  for (int64_t block : form.blocks) channels *= block;
  if (channels == g.in_channels) return;
  const bool is_large_product = channels >= kLargeDepth && g.out_channels >= kLargeColumns;
  // A lone 16-bit element cannot be copied to shared memory without passing through a register.
  const bool is_odd = !form.planar && g.in_channels * size_of(pass.dtype) % 4;
  if (is_folded() && !((is_odd || is_large_product) && gains_by_depth(pass, form.blocks, channels)))
    return form.blocks.assign(g.rank, 1);
  form.rewrite = "space to depth",
  form.spare_channels = round_up(channels, kChannelTile) - channels;
}

}  // namespace

// Copying x's windows then moves less than transposing the kernel and its gradient for cuDNN. In a
// model, XLA merges those transpositions with the kernel's casts.
bool is_bound_by_kernel(const Pass& pass, Destination to) {
  const Geometry& g = pass.geometry;
  const int64_t bytes = g.kernel_size() * size_of(pass.dtype);
  auto is_short = [](const Axis& a) { return a.kernel <= kMostCopiedTaps; };
  return to.platform == Platform::kCuda && !to.in_model && g.groups == 1 && g.pads_with_zeros() &&
         bytes >= kLeastBindingBytes &&
         kLeastOutputsPerWindow * pass.samples_per_instance() * g.output_positions() <=
             g.out_channels &&
         std::all_of(g.axes, g.axes + kMaxRank, is_short);
}

double cost(Pass pass) {
  pass.geometry.layout = KernelLayout::kKio;
  const Pass planned = with_fp8_settled(without_negative_padding(pass), Platform::kCuda);
  return candidates_for(planned, Platform::kCuda).cost;
}

bool takes_fp8(Pass pass, bool is_backward, Platform platform) {
  pass.geometry.layout = KernelLayout::kKio;
  return settled(pass, is_backward ? other_way(pass.writes) : pass.writes, platform).in_fp8();
}

Form form_for(Pass pass, Destination to) {
  Geometry& g = pass.geometry;
  const KernelLayout stored = std::exchange(g.layout, KernelLayout::kKio);
  const bool on_gpu = to.platform == Platform::kCuda;
  Form form{};
  form.gathers_padding = !g.pads_with_zeros() && gains_by_gathering(pass, to);
  if (pass.writes == Writes::kOutput && is_bound_by_kernel(pass, to)) {
    form.layout = KernelLayout::kKio, form.is_matrix_product = true;
    return form;
  }
  // In a model, the layers around it run channels last on a GPU, and XLA cancels the transposes.
  form.planar =
      g.planar && (on_gpu ? !to.in_model : g.groups > 1) && stays_planar(pass, to.platform);
  g.planar = false;
  if (g.pads_with_zeros()) choose_rewrite(form, pass, on_gpu);
  if (on_gpu && form.rewrite.empty() && !form.planar && g.pads_with_zeros() &&
      gains_by_spare_channels(pass, form))
    form.rewrite = "spare channels";
  if (form.planar && on_gpu && form.rewrite != "space to depth") form.rewrite = "";

  const KernelLayout in_place =
      is_read_in_place(g, stored, form.planar) ? stored : KernelLayout::kKio;
  // cuDNN wants a kernel's output channels first, which costs transposing it and its gradient.
  form.layout = g.is_depthwise() && g.groups > 1 ? KernelLayout::kKio
                : !on_gpu || takes_kio(pass)     ? in_place
                                                 : KernelLayout::kOki;
  if (form.layout == KernelLayout::kOki) g.layout = form.layout;

  const int64_t y = pass.writes == Writes::kInput ? g.input_size() : g.output_size();
  const bool outweighs_kernel = pass.batch * y >= kLeastOutputsPerWeight * g.kernel_size();
  if (!on_gpu || pass.instances > 1) return form;
  for (const auto& [writes, name] :
       {std::pair{pass.writes, "y"}, {other_way(pass.writes), "dx"}, {Writes::kKernel, "dw"}}) {
    const Engine* engine = candidates_of(pass, writes).cheapest();
    if (form.rewrite.empty() && engine && engine->takes_wide_kernel)
      form.rounding_passes.push_back(name);
  }
  Epilogue expression, residual;
  expression.program.size = 1, residual.residual.exists = true;
  form.takes_expression = g.is_depthwise() || absorbs(pass, expression);
  form.beats_adding = pass.writes == Writes::kOutput && outweighs_kernel && form.rewrite.empty() &&
                      absorbs(pass, residual);
  return form;
}

}  // namespace jaxconv::conv
