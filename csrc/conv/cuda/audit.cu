// Runs a plan on noise, and compares a sample of its results with the convolution's definition.
// A block has one element. Latency bounds it.
#include "conv/cuda/backend.h"
#include "conv/reference/element.h"
#include "device/cuda/device.h"
#include "device/cuda/epilogue.cuh"
#include "device/cuda/services.h"

namespace jaxconv::conv {
namespace {

constexpr int kSamples = 1024, kKernelSamples = 128, kKernelThreads = 256;
// Of a typical result: above the rounding of every dtype, and below one missing row in a hundred.
constexpr double kTolerance = 0.04;
// The same for numbers just below TF32's. Truncating one operand makes about twice this error.
constexpr double kRoundingTolerance = 0x1.8p-12;
constexpr uint32_t kBitsBeyondTf32 = 0x1fff;
// Infinities are this many windows apart, so that most results meet one or none.
constexpr int kWindowsPerInfinity = 2;

// Infinities go into every `channel_period`th channel of every other group, in one pixel per
// period.
template <class T>
struct Spoiling {
  T* data;
  int64_t pixels, pixel_period, channels, group_channels, channel_period;
  int parity = 0;  // of those groups
  float value = -INFINITY;
};

template <class T>
__global__ void spoil(Spoiling<T> s) {
  const int64_t count = ceil_div(s.pixels, s.pixel_period) * s.channels;
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    const int64_t channel = i % s.channels, first = i / s.channels * s.pixel_period;
    const int64_t pixel = lesser(first + s.pixel_period / 2, s.pixels - 1);
    if (channel / s.group_channels % 2 == s.parity &&
        channel % s.group_channels % s.channel_period == 0)
      s.data[pixel * s.channels + channel] = T(s.value);
  }
}

struct Words {
  uint32_t* data;
  int64_t count;
};

__global__ void set_bits_beyond_tf32(Words words) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < words.count;
       i += gridDim.x * blockDim.x)
    words.data[i] |= kBitsBeyondTf32;
}

template <class T>
struct Comparison {
  Reference<T> reference;
  const T* results;
  int* failed;
  int64_t channels, groups, channel_pitch;  // of the results
  double tolerance, relative_tolerance;
  int spoilt_parity = -1;  // of the groups; -1 for none
  Epilogue epilogue;       // if the plan does it
};

template <class T>
__global__ void __launch_bounds__(kKernelThreads)
    compare_sample(const __grid_constant__ Comparison<T> c) {
  const uint64_t elements = c.reference.elements(),
                 hash = (blockIdx.x + 1) * 0x9e3779b97f4a7c15u >> 20;
  // Some are at the two ends, where padding tells.
  const int64_t element = blockIdx.x % 8 == 0   ? hash % c.channels
                          : blockIdx.x % 8 == 1 ? elements - 1 - hash % c.channels
                                                : hash % elements;
  double* parts = reinterpret_cast<double*>(cuda::dynamic_shared_memory());
  parts[threadIdx.x] = c.reference.sum(element, threadIdx.x, blockDim.x);
  __syncthreads();
  if (threadIdx.x != 0) return;
  double exact = 0;
  for (int i = 0; i < blockDim.x; ++i) exact += parts[i];
  exact += cuda::load_parameter<1>(c.epilogue.bias, 0, element % c.channels)[0];
  if (const Tensor& skip = c.epilogue.residual) exact += float(static_cast<T*>(skip.data)[element]);
  if (c.epilogue.program.name == Activation::kRelu && exact < 0) exact = 0;  // cuDNN has no other.
  const float result = float(c.results[element]);
  const int64_t group = element / c.channel_pitch % c.channels * c.groups / c.channels;
  // Within its group an infinity may spread, but it must not vanish.
  const bool is_right =
      group % 2 == c.spoilt_parity
          ? isfinite(exact) || !isfinite(result)
          : fabs(result - exact) <= c.tolerance + fabs(exact) * c.relative_tolerance;
  if (!is_right) *c.failed = 1;
}

// What the noise is overwritten with: nothing, its last bits, lone infinities or NaNs, or every
// other group.
enum class Trial { kValues, kRounding, kSaturation, kNan, kEvenGroups, kOddGroups };

template <class T>
Spoiling<T> spoiling_of(const Pass& pass, const Tensors& tensors, Trial trial) {
  const Geometry& g = pass.geometry;
  const bool is_dy = pass.writes == Writes::kInput;
  const int64_t channels = is_dy ? g.out_channels : g.in_channels;
  const int64_t pixels = pass.batch * (is_dy ? g.output_positions() : g.input_positions());
  T* data = static_cast<T*>(is_dy ? tensors.output : tensors.input);
  Spoiling<T> s{data, pixels, 1, channels, channels / g.groups, 1};
  s.parity = trial == Trial::kOddGroups;
  if (trial == Trial::kEvenGroups || trial == Trial::kOddGroups) return s;
  if (trial == Trial::kNan) s.value = NAN;
  const bool is_kernel = pass.writes == Writes::kKernel;
  s.pixel_period = is_kernel ? s.pixels + 1 : kWindowsPerInfinity * g.taps() + 1;
  s.channel_period = is_kernel ? 2 : s.group_channels;
  return s;
}

template <class T>
void run_and_compare(const Pass& pass, const Plan& plan, const Scratch& scratch, Trial trial,
                     const Context& context) {
  const Geometry& g = pass.geometry;
  const bool is_spoilt = trial > Trial::kRounding;
  if (const Tensors& t = scratch.tensors; trial == Trial::kRounding) {
    for (const auto& [data, count] : {std::pair{t.input, pass.batch * g.input_size()},
                                      {t.kernel, pass.instances * g.kernel_size()},
                                      {t.output, pass.batch * g.output_size()}})
      cuda::launch(set_bits_beyond_tf32, {256, 256}, context,
                   Words{static_cast<uint32_t*>(data), count});
  }
  if (is_spoilt)
    cuda::launch(spoil<T>, {256, 256}, context, spoiling_of<T>(pass, scratch.tensors, trial));
  cuda::fill(scratch.written, 0xff, scratch.written_bytes, context);
  cuda::fill(scratch.workspace.data(), 0xff, scratch.workspace.bytes(), context);
  plan.run(scratch.tensors, scratch.workspace, context);

  const bool is_input = pass.writes == Writes::kInput, is_kernel = pass.writes == Writes::kKernel;
  const int64_t terms = is_kernel ? pass.samples_per_instance() * g.output_positions()
                                  : g.taps() * (is_input ? g.group_outputs() : g.group_inputs());
  const int64_t pitch = is_kernel ? g.pitches().output : 1;
  const double typical = std::sqrt(terms) / 3;
  Comparison<T> comparison{{pass, scratch.tensors}, static_cast<T*>(scratch.written), scratch.flag};
  comparison.channels = is_input ? g.in_channels : g.out_channels, comparison.groups = g.groups;
  comparison.channel_pitch = pitch, comparison.tolerance = kTolerance * typical;
  comparison.relative_tolerance = 1. / 64;
  if (trial == Trial::kRounding)
    comparison.tolerance = kRoundingTolerance * typical, comparison.relative_tolerance = 0;
  if (is_spoilt) comparison.spoilt_parity = trial == Trial::kOddGroups;
  if (plan.absorbs) comparison.epilogue = scratch.tensors.epilogue;
  const int threads = is_kernel ? kKernelThreads : 1;
  cuda::launch(compare_sample<T>,
               {is_kernel ? kKernelSamples : kSamples, threads, threads * int(sizeof(double))},
               context, comparison);
}

}  // namespace

std::optional<bool> audit_on_cuda(const Pass& pass, const Plan& plan, int64_t workspace_bytes,
                                  const Context& context) {
  const Scratch scratch(pass, workspace_bytes, context);
  if (!scratch) return std::nullopt;
  cuda::fill(scratch.flag, 0, sizeof(int), context);
  cuda::with_dtype(pass.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    auto run = [&](Trial trial) { run_and_compare<T>(pass, plan, scratch, trial, context); };
    if (plan.trust == Trust::kMayBeWrong) run(Trial::kValues);
    if (pass.dtype == DType::kFloat32) run(Trial::kRounding);
    if (pass.dtype == DType::kFloat16) run(Trial::kSaturation);
    if (plan.absorbs && pass.epilogue.activates()) run(Trial::kNan);
    if (pass.geometry.groups > 1) run(Trial::kEvenGroups);
    // With more groups, a clean one has a spoilt one on each side already.
    if (pass.geometry.groups == 2) {
      scratch.refill(context);
      run(Trial::kOddGroups);
    }
  });
  int failed;
  const cudaStream_t stream = cuda::stream_of(context);
  cuda::check(cudaMemcpyAsync(&failed, scratch.flag, sizeof(int), cudaMemcpyDeviceToHost, stream),
              "auditing a plan");
  cuda::check(cudaStreamSynchronize(stream), "auditing a plan");
  return !failed;
}

}  // namespace jaxconv::conv
