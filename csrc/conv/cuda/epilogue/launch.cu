// Launches kernel.cuh: compiled for the call, or without NVRTC in a plain form that takes any.
#include <numeric>

#include "conv/cuda/backend.h"
#include "conv/cuda/epilogue/kernel.cuh"
#include "device/cuda/device.h"
#include "device/cuda/partial_sums.h"
#include "device/interpreter.h"
#include "runtime/jit/cuda/module.h"
#include "runtime/memory.h"

namespace jaxconv::conv {
namespace strips {
namespace {

// Enough blocks to fill any GPU, yet few enough that their partial sums stay small.
constexpr int kMostBlocks = 1024;
// A thread first waits for its parameters. With fewer rows than this, one wave of blocks is faster.
constexpr int kLeastRowsOfWaves = 32;

template <class T>
__global__ void __launch_bounds__(kThreads) plain_epilogue(const __grid_constant__ Launch launch) {
  const Epilogue& e = launch.epilogue;
  Column<T, 1, Interpreter> column(launch, e.stages(), e.program.coefficients);
  launch.dy ? column.backward() : column.forward();
}

Shape shape_of(const Problem& p) {
  // Coefficients and their sums take registers for each channel of an access.
  const int widest = p.epilogue.program.coefficients ? 4 : cuda::kVectorBytes / size_of(p.dtype);
  const int vector = jit::is_available() ? int(std::gcd(widest, p.y_channels())) : 1;
  return {p.dtype, p.backward, vector, p.epilogue.stages()};
}

Launch cut(const Problem& p, void* z) {
  Launch l{p.epilogue, p.dy, z, p.y, {}, p.y_channels(), p.y_positions()};
  int64_t samples = p.epilogue.samples_sharing(p.batch);
  for (const Parameter& gradient : p.epilogue_gradients()) samples = gradient.shared_by(samples);
  const int64_t columns = l.channels / shape_of(p).vector;
  l.strips = int(ceil_div(columns, kThreads));
  l.columns = int(ceil_div(columns, l.strips));
  l.lanes = kThreads / l.columns;
  l.segments = p.batch / samples, l.segment_rows = samples * l.positions;
  const int64_t steps = ceil_div(l.segment_rows, l.lanes), units = l.segments * l.strips;
  const int wave = kBlocks * cuda::current_device().multiprocessors;
  const bool is_long = units * steps >= int64_t(kMostBlocks) * kLeastRowsOfWaves;
  const int blocks = is_long ? kMostBlocks : lesser(wave, kMostBlocks);
  l.parts = lesser(greater(blocks / units, 1), ceil_div(steps, kRowsInFlight));
  return l;
}

void run(const Problem& p, const Launch& launch, const Context& context) {
  const int table_bytes = p.backward * kThreads * shape_of(p).vector * int(sizeof(float));
  const cuda::Grid grid{launch.rows_of_sums() * launch.strips, kThreads, table_bytes};
  if (jit::is_available()) {
    return jit::Module::of(epilogue_source(p))
        ->launch("jaxconv_conv_epilogue", grid, context, &launch);
  }
  cuda::with_dtype(p.dtype, [&](auto tag) {
    cuda::launch(plain_epilogue<typename decltype(tag)::Type>, grid, context, launch);
  });
}

}  // namespace
}  // namespace strips

jit::Source epilogue_source(const Problem& p) {
  return jit::source_of("conv/cuda/epilogue/compiled.cuh", strips::shape_of(p), p.epilogue.program);
}

void finish_forward_on_cuda(const Problem& p, void* z, const Context& context) {
  strips::run(p, strips::cut(p, z), context);
}

void start_backward_on_cuda(const Problem& p, void* dz, Workspace workspace,
                            const Context& context) {
  strips::Launch launch = strips::cut(p, dz);
  const int64_t rows = launch.rows_of_sums(), each = rows * launch.channels;
  const int64_t bytes = p.epilogue_gradient_count() * each * sizeof(float);
  const WorkspaceOrLoan room(workspace, bytes, context);
  float* unused = static_cast<float*>(room.workspace.data());
  std::vector<cuda::PartialSums> sums;
  const auto gradients = p.epilogue_gradients();
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i]) launch.sums[i] = std::exchange(unused, unused + each);
    sums.push_back({launch.sums[i], rows, gradients[i]});
  }
  strips::run(p, launch, context);
  cuda::finish_sums(sums, context);
}

WorkspaceSize start_backward_workspace_on_cuda(const Problem& p) {
  const int64_t row = p.y_channels() * sizeof(float), count = p.epilogue_gradient_count();
  const int64_t widest_strip = strips::kThreads * 2 * cuda::kVectorBytes;
  return {count * strips::kMostBlocks * lesser(row, widest_strip), count * row};
}

}  // namespace jaxconv::conv
