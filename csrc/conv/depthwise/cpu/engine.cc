// The depthwise engines on the CPU, which spread a pass's stretches, or its planes, over threads.
#include <cmath>

#include "conv/costs.h"
#include "conv/depthwise/cpu/kernels.h"

#include <algorithm>

#include "device/cpu/parallel.h"

namespace jaxconv::conv {
namespace {

constexpr int64_t kStretchPositions = 128;
// The kernel's gradient is cut into about this many tasks: by rows while their partial sums stay
// below a fraction of the input, and then by channels.
constexpr int64_t kGradientTasks = 32, kInputBytesPerPartialByte = 32, kLeastChannels = 32;

// The stretches of a pass, sample by sample.
class Stretches {
 public:
  Stretches(const Pass& pass, const Tensors& tensors)
      : pass_(pass),
        g_(pass.geometry),
        tensors_(tensors),
        extent_(pass.writes == Writes::kInput ? &Axis::input : &Axis::output),
        per_row_(ceil_div(g_.axes[2].*extent_, kStretchPositions)) {}

  int64_t per_sample() const { return g_.axes[0].*extent_ * g_.axes[1].*extent_ * per_row_; }

  Stretch operator[](int64_t index) const {
    const int64_t sample = index / per_sample(), row = index % per_sample() / per_row_;
    const int64_t begin = index % per_row_ * kStretchPositions, height = g_.axes[1].*extent_;
    auto at = [&](void* data, int64_t offset) {
      return static_cast<char*>(data) + offset * size_of(pass_.dtype);
    };
    return {{at(tensors_.input, sample * g_.input_size()),
             at(tensors_.kernel, sample / pass_.samples_per_instance() * g_.kernel_size()),
             at(tensors_.output, sample * g_.output_size())},
            {row / height, row % height},
            begin,
            lesser(begin + kStretchPositions, g_.axes[2].*extent_),
            0,
            g_.in_channels};
  }

 private:
  const Pass& pass_;
  const Geometry& g_;
  const Tensors tensors_;
  int64_t Axis::* const extent_;
  const int64_t per_row_;
};

int64_t sum_bytes(const Pass& pass) {
  return pass.geometry.kernel_size() * size_of(accumulator_of(pass.dtype));
}

// Into how many parts the rows of each instance are cut.
int64_t row_parts(const Pass& pass) {
  const int64_t input =
      pass.samples_per_instance() * pass.geometry.input_size() * size_of(pass.dtype);
  return std::clamp<int64_t>(input / (kInputBytesPerPartialByte * sum_bytes(pass)), 1,
                             ceil_div(kGradientTasks, pass.instances));
}

// A single part of the accumulator's dtype is summed in the result itself.
int64_t partial_bytes(const Pass& pass, int64_t parts) {
  if (pass.writes != Writes::kKernel) return 0;
  return parts == 1 && accumulator_of(pass.dtype) == pass.dtype
             ? 0
             : pass.instances * parts * sum_bytes(pass);
}

template <cpu::Isa kIsa>
void sum_kernel_gradient(const Pass& pass, const Tensors& tensors, Workspace workspace,
                         const Context& context) {
  const Geometry& g = pass.geometry;
  const Stretches stretches(pass, tensors);
  // A program with a symbolic batch may have declared less than this batch would ask for.
  const int64_t room = workspace.bytes() / (pass.instances * sum_bytes(pass));
  const int64_t parts = std::clamp<int64_t>(room, 1, row_parts(pass));
  const int64_t bytes = partial_bytes(pass, parts);
  char* sums = bytes ? workspace.take(bytes) : static_cast<char*>(tensors.kernel);
  std::fill_n(sums, pass.instances * parts * sum_bytes(pass), 0);

  const int64_t wanted = ceil_div(kGradientTasks, pass.instances * parts);
  const int64_t channels = round_up(ceil_div(g.in_channels, wanted), kLeastChannels);
  const int64_t strips = ceil_div(g.in_channels, channels);
  const int64_t count = pass.samples_per_instance() * stretches.per_sample();
  cpu::parallel_for(context, pass.instances * parts * strips, [&](int64_t task) {
    const int64_t row = task / strips, first = row / parts * count, part = row % parts;
    for (int64_t i = count * part / parts; i < count * (part + 1) / parts; ++i) {
      Stretch stretch = stretches[first + i];
      stretch.tensors.kernel = sums + row * sum_bytes(pass);
      stretch.first_channel = task % strips * channels;
      stretch.end_channel = lesser(stretch.first_channel + channels, g.in_channels);
      run_stretch<kIsa>(pass, stretch);
    }
  });
  if (!bytes) return;
  cpu::add_partial_sums(sums, parts, accumulator_of(pass.dtype), pass.kernel(tensors.kernel),
                        context);
}

std::vector<Plan> plans(const Pass& pass, int64_t, int) {
  auto launch = [pass](const Tensors& tensors, Workspace workspace, const Context& context) {
    cpu::with_best_isa([&](auto isa) {
      constexpr cpu::Isa kIsa = decltype(isa)::value;
      if (pass.writes == Writes::kKernel)
        return sum_kernel_gradient<kIsa>(pass, tensors, workspace, context);
      const Stretches stretches(pass, tensors);
      cpu::parallel_for(context, pass.batch * stretches.per_sample(),
                        [&](int64_t i) { run_stretch<kIsa>(pass, stretches[i]); });
    });
  };
  return {{"depthwise", launch}};
}

std::string refusal(const Pass& pass) {
  return pass.geometry.is_depthwise() ? "" : "takes one channel per group";
}

// One channel leaves the vectors all but empty. XLA fills its own with the taps of a long filter
// along one axis, though not for a strided one's gradients.
double estimate(const Pass& pass) {
  constexpr int kMostTaps = 32;
  const Geometry& g = pass.geometry;
  const bool is_line =
      std::any_of(g.axes, g.axes + kMaxRank, [&](const Axis& a) { return a.kernel == g.taps(); });
  const bool is_dense = pass.writes == Writes::kOutput || g.strides() == 1;
  return g.in_channels == 1 && is_line && g.taps() > kMostTaps && is_dense ? INFINITY
                                                                           : least_cost(pass);
}

WorkspaceSize workspace(const Pass& pass) {
  return {0, ceil_div(partial_bytes(pass, row_parts(pass)), pass.batch)};
}

// Channels first, which spares XLA two transposed copies.
std::vector<Plan> planar_plans(const Pass& pass, int64_t, int) {
  auto launch = [pass](const Tensors& tensors, Workspace, const Context& context) {
    const int64_t channels = pass.geometry.in_channels;
    const int64_t count = pass.writes == Writes::kKernel ? pass.instances : pass.batch;
    cpu::with_best_isa([&](auto isa) {
      cpu::parallel_for(context, count * channels, [&](int64_t i) {
        run_plane<decltype(isa)::value>(pass, tensors, i / channels, i % channels);
      });
    });
  };
  return {{"depthwise-planar", launch}};
}

std::string planar_refusal(const Pass& pass) {
  return pass.geometry.axes[2].stride == 1 ? refusal(pass) : "takes no stride along the last axis";
}

}  // namespace

extern const Engine kCpuDepthwiseEngine{.name = "depthwise",
                                        .refusal = refusal,
                                        .workspace = workspace,
                                        .plans = plans,
                                        .estimate = estimate};
extern const Engine kCpuPlanarEngine{.name = "depthwise-planar",
                                     .refusal = planar_refusal,
                                     .plans = planar_plans,
                                     .channels = Channels::kFirst};

}  // namespace jaxconv::conv
