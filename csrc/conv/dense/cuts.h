// What the dense engines share on the host. Each has its own ways to *cut* a pass into tiles. It
// ranks them without running them, and compiles the best.
#pragma once

#include <climits>
#include <cmath>

#include "conv/costs.h"
#include "conv/dense/operands.h"
#include "conv/engine.h"

namespace jaxconv::conv {

template <class Cut>
struct Rated {
  Cut cut;
  double cycles;  // an estimate
  std::string name;
};

// The busiest resource bounds the time, and the others delay it the more the closer they come.
template <int kPower>
double together(std::initializer_list<double> cycles) {
  static_assert(kPower == 3 || kPower == 6);
  double sum = 0;
  for (double each : cycles) {
    const double cube = each * each * each;
    sum += kPower == 3 ? cube : cube * each * each * each;
  }
  return std::cbrt(kPower == 3 ? sum : std::sqrt(sum));
}

inline Operands operands_of(const Pass& pass, const Tensors& t) {
  const bool is_dx = pass.writes == Writes::kInput;
  return {is_dx ? t.output : t.input,
          is_dx ? t.input : t.output,
          t.kernel,
          t.head,
          t.epilogue,
          t.neighbours,
          t.overlaps_next};
}

// A workspace of as many bytes as the engine would ask for.
inline constexpr int64_t kAsNeeded = INT64_MAX;

// Completes an engine. `kBestCuts(pass, workspace_bytes, limit)` are those worth compiling, and
// `source_of` and `plan_of` take one of them.
template <auto kBestCuts>
constexpr Engine with_cuts(Engine engine) {
  engine.estimate = [](const Pass& pass) -> double {
    const auto cuts = kBestCuts(pass, kAsNeeded, 1);
    return cuts.empty() ? INFINITY : cuts[0].cycles / kCyclesPerMicrosecond;
  };
  engine.kernels = [](const Pass& pass, int64_t workspace_bytes) {
    std::vector<jit::Source> sources;
    for (const auto& rated : kBestCuts(pass, workspace_bytes, pass.numerics.tunes() ? INT_MAX : 1))
      sources.push_back(source_of(pass, rated.cut));
    return sources;
  };
  engine.plans = [](const Pass& pass, int64_t workspace_bytes, int limit) {
    std::vector<Plan> plans;
    for (const auto& rated : kBestCuts(pass, workspace_bytes, limit))
      plans.push_back(plan_of(pass, rated));
    return plans;
  };
  engine.takes_kio = engine.takes_padding_modes = engine.takes_any_source = true;
  engine.takes_wide_kernel = engine.folds = engine.serves_neighbours = true;
  return engine;
}

}  // namespace jaxconv::conv
