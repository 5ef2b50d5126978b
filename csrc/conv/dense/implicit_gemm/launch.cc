#include "conv/cuda/neighbours.h"
#include "conv/dense/implicit_gemm/cut.h"
#include "device/cuda/partial_sums.h"
#include "runtime/jit/cuda/module.h"
#include "runtime/memory.h"

namespace jaxconv::conv::implicit_gemm {
namespace {

constexpr int kPackThreads = 256;

bool can_overlap() { return cuda::current_device().capability == 90; }

void gather(const Cut& cut, jit::Module& kernel, Launch launch, Workspace workspace,
            const Context& context) {
  launch.weights = workspace.take(cut.workspace_bytes);
  const int64_t packed_bytes = cut.workspace_bytes - cut.partial_bytes(), lanes = packed_bytes / 8;
  launch.partial_sums = static_cast<char*>(launch.weights) + packed_bytes;
  kernel.launch("jaxconv_implicit_gemm_pack", {ceil_div(lanes, kPackThreads), kPackThreads},
                context, &launch);
  cuda::Grid grid{cut.blocks, cut.layout.threads(), cut.shared_bytes()};
  grid.overlaps = can_overlap();
  kernel.launch("jaxconv_implicit_gemm_gather", grid, context, &launch);
  finish_neighbours(launch.neighbours, launch.partial_sums, cut.partial_rows(), context);
}

// The kernel leaves out taps that meet only padding.
bool has_dead_taps(const Geometry& g) {
  return std::any_of(g.axes, g.axes + kMaxRank,
                     [](const Axis& a) { return a.is_dead(0) || a.is_dead(a.kernel - 1); });
}

void correlate(const Pass& pass, const Cut& cut, jit::Module& kernel, Launch launch, bool overlaps,
               Workspace workspace, const Context& context) {
  const Parameter gradient = pass.kernel(launch.kernel);
  int64_t bytes = gradient.instances * gradient.size * size_of(gradient.dtype);
  if (cut.parts > 1) launch.kernel = workspace.take(bytes = cut.workspace_bytes);
  if (has_dead_taps(pass.geometry)) fill(launch.kernel, 0, bytes, context);
  cuda::Grid grid{cut.blocks, cut.layout.threads(), cut.shared_bytes()};
  grid.overlaps = can_overlap() && overlaps && !has_dead_taps(pass.geometry);
  kernel.launch("jaxconv_implicit_gemm_correlate", grid, context, &launch);
  if (cut.parts > 1)
    cuda::finish_sums({{static_cast<float*>(launch.kernel), pass.instances * cut.parts, gradient}},
                      context);
}

}  // namespace

bool absorbs(const Pass& pass) {
  return pass.epilogue.has_only(pass.writes == Writes::kKernel ? 0 : Epilogue::kAll);
}

jit::Source source_of(const Pass& pass, const Cut& cut) {
  return jit::source_of(cut.gathers ? "conv/dense/implicit_gemm/gather.cuh"
                                    : "conv/dense/implicit_gemm/correlate.cuh",
                        cut.layout, pass.epilogue.program, pass.neighbours.prologue);
}

Plan plan_of(const Pass& pass, const Rated<Cut>& rated) {
  auto run = [pass, cut = rated.cut, kernel = jit::Module::on_demand(source_of(pass, rated.cut))](
                 const Tensors& tensors, Workspace workspace, const Context& context) {
    const Launch launch{operands_of(pass, tensors),
                        nullptr,
                        int(pass.instances),
                        int(pass.runs_per_instance()),
                        cut.parts,
                        int(pass.samples_per_run()),
                        cut.sample_tiles};
    if (cut.gathers) return gather(cut, *kernel(), launch, workspace, context);
    correlate(pass, cut, *kernel(), launch, tensors.overlaps_previous, workspace, context);
  };
  return {.name = rated.name,
          .launch = run,
          .absorbs = absorbs(pass),
          .serves_neighbours = true,
          .overlaps = true};
}

}  // namespace jaxconv::conv::implicit_gemm
