#include "conv/costs.h"

#include <mutex>

#include "runtime/lru_cache.h"

namespace jaxconv::conv {
namespace {

// An estimate may take a millisecond's search, and the planner asks again and again.
double remembered_estimate(const Engine& engine, const Pass& pass) {
  constexpr size_t kMostKept = 8192;
  static std::mutex mutex;
  static auto& kept = *new LruCache<std::pair<const Engine*, Shape>, double>;
  const std::lock_guard lock(mutex);
  if (kept.size() >= kMostKept) (void)kept.evict(kMostKept / 2);
  return *kept.get({&engine, pass.key()},
                   [&] { return std::make_shared<double>(engine.estimate(pass)); });
}

double result_bytes(const Pass& pass) {
  const Geometry& g = pass.geometry;
  return double(pass.batch) * (pass.writes == Writes::kInput ? g.input_size() : g.output_size()) *
         size_of(pass.dtype);
}

}  // namespace

int epilogue_tensors(const Pass& pass) {
  return bool(pass.epilogue.residual) + bool(pass.epilogue.preactivation) +
         bool(pass.neighbours.x) + bool(pass.neighbours.dskip) + bool(pass.neighbours.activated);
}

double epilogue_bytes(const Pass& pass) { return epilogue_tensors(pass) * result_bytes(pass); }

double bytes_of(const Pass& pass) {
  const Geometry& g = pass.geometry;
  double read = 1;  // A stride may pass over some of the input.
  for (const Axis& a : g.axes)
    read *= pass.writes == Writes::kInput ? 1 : lesser(double(a.kernel) / a.stride, 1. / a.repeats);
  const double elements = pass.batch * (read * g.input_size() + g.output_size()) +
                          double(pass.instances) * g.kernel_size();
  return elements * size_of(pass.dtype) + epilogue_bytes(pass);
}

double products_of(const Pass& pass) {
  return double(pass.batch) * pass.geometry.kernel_size() * pass.geometry.output_positions();
}

double least_cost(const Pass& pass) {
  return greater(bytes_of(pass) / kBytesPerMicrosecond,
                 products_of(pass) / (kProductsPerMicrosecond * (1 + pass.in_fp8())));
}

double prologue_instructions(const Pass& pass) {
  const Neighbours& n = pass.neighbours;
  const double repacking = size_of(pass.dtype) == 2 ? 2.5 : 0;
  constexpr double kToNormalise = 6;
  return repacking + 2 * n.prologue.is_affine +
         n.prologue.normalises * kToNormalise * (n.x ? 2 : 1) +
         instructions_of(n.x ? n.prologue.derivative : n.prologue.program, bool(n.x));
}

double neighbours_instructions(const Pass& pass) {
  constexpr double kForMoments = 6;
  const Neighbours& n = pass.neighbours;
  return n.moments ? kForMoments : n.x ? prologue_instructions(pass) + n.partial_floats() : 0;
}

double cost_of_epilogue(const Pass& pass) {
  const int moves = pass.writes == Writes::kKernel ? 1 : 2;
  return pass.epilogue ? cost_of_moving(moves * result_bytes(pass) + epilogue_bytes(pass)) : 0;
}

double cost_on(const Engine& engine, const Pass& pass) {
  if (!engine.estimate) return least_cost(pass);
  if (engine.absorbs(pass)) return remembered_estimate(engine, pass);
  Pass bare = pass;
  bare.epilogue = {};
  return remembered_estimate(engine, bare) + (engine.whole_calls ? 0 : cost_of_epilogue(pass));
}

}  // namespace jaxconv::conv
