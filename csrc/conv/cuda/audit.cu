// Runs a plan on noise, and compares a sample of its results with the convolution's definition.
// Every other group of the input is NaN, so a plan that mixes groups fails too. A block has one
// element. Latency bounds it.
#include "conv/cuda/audit.h"

#include "common/cuda/device.h"
#include "common/cuda/numeric.cuh"
#include "common/cuda/services.h"
#include "conv/cuda/scratch.h"
#include "conv/direct/element.h"

namespace jaxconv::conv {
namespace {

constexpr int kSamples = 1024, kKernelSamples = 128, kKernelThreads = 256;
// Of a typical result: above the rounding of every dtype, and below one missing row in a hundred.
constexpr double kTolerance = 0.04;

template <class T>
struct Spoiling {
  T* data;
  int64_t size, channels, group_channels;
};

template <class T>
__global__ void spoil_even_groups(Spoiling<T> s) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < s.size; i += gridDim.x * blockDim.x) {
    if (i % s.channels / s.group_channels % 2 == 0) s.data[i] = T(NAN);
  }
}

template <class T>
struct Comparison {
  Direct<T> direct;
  const T* results;
  int64_t edge;  // elements at each end, where padding tells
  double tolerance;
  int* failed;
};

template <class T>
__global__ void __launch_bounds__(kKernelThreads)
    compare_sample(const __grid_constant__ Comparison<T> c) {
  const uint64_t elements = c.direct.elements(),
                 hash = (blockIdx.x + 1) * 0x9e3779b97f4a7c15u >> 20;
  const int64_t element = blockIdx.x % 8 == 0   ? hash % c.edge
                          : blockIdx.x % 8 == 1 ? elements - 1 - hash % c.edge
                                                : hash % elements;
  double* parts = reinterpret_cast<double*>(cuda::dynamic_shared_memory());
  parts[threadIdx.x] = c.direct.sum(element, threadIdx.x, blockDim.x);
  __syncthreads();
  if (threadIdx.x != 0) return;
  double exact = 0;
  for (int i = 0; i < blockDim.x; ++i) exact += parts[i];
  if (!isnan(exact) && !(fabs(float(c.results[element]) - exact) <= c.tolerance)) *c.failed = 1;
}

template <class T>
void spoil(const Pass& pass, const Tensors& tensors, const Context& context) {
  const Geometry& g = pass.geometry;
  const Spoiling<T> spoiling =
      pass.writes == Writes::kInput
          ? Spoiling<T>{static_cast<T*>(tensors.output), pass.batch * g.output_size(),
                        g.out_channels, g.group_outputs()}
          : Spoiling<T>{static_cast<T*>(tensors.input), pass.batch * g.input_size(), g.in_channels,
                        g.group_inputs()};
  cuda::launch(spoil_even_groups<T>, {1024, 256}, context, spoiling);
}

template <class T>
void compare(const Pass& pass, const Scratch& scratch, const Context& context) {
  const Geometry& g = pass.geometry;
  const Direct<T> direct(pass, scratch.tensors);
  const bool is_input = pass.writes == Writes::kInput, is_kernel = direct.writes_kernel();
  const int64_t terms = is_kernel ? pass.samples_per_instance() * g.output_positions()
                                  : g.taps() * (is_input ? g.group_outputs() : g.group_inputs());
  const double typical = std::sqrt(terms) / 3;
  const Comparison<T> comparison{
      direct, static_cast<T*>(scratch.written),
      lesser(is_input ? g.in_channels : g.out_channels, direct.elements()), kTolerance * typical,
      scratch.flag};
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
  cuda::fill(scratch.written, 0xff, scratch.written_bytes, context);
  cuda::fill(scratch.workspace.data(), 0xff, workspace_bytes, context);
  cuda::fill(scratch.flag, 0, sizeof(int), context);
  cuda::with_dtype(pass.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if (pass.geometry.groups > 1) spoil<T>(pass, scratch.tensors, context);
    plan.launch(scratch.tensors, scratch.workspace, context);
    compare<T>(pass, scratch, context);
  });
  int failed;
  const cudaStream_t stream = cuda::stream_of(context);
  cuda::check(cudaMemcpyAsync(&failed, scratch.flag, sizeof(int), cudaMemcpyDeviceToHost, stream),
              "auditing a plan");
  cuda::check(cudaStreamSynchronize(stream), "auditing a plan");
  return !failed;
}

}  // namespace jaxconv::conv
