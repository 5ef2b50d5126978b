#include "conv/candidates.h"

#include <algorithm>
#include <map>

#include "conv/backend.h"
#include "conv/costs.h"

namespace jaxconv::conv {

Candidates candidates_for(const Pass& pass, Platform platform) {
  constexpr double kSlowestWorthTiming = 1.25;  // Estimates are seldom further off.
  Candidates candidates;
  auto is_taken_by = [&](const Engine* engine) {
    if (!engine->reads(pass)) return false;
    const std::string refusal = engine->refusal(pass), entry = concat(engine->name, ": ", refusal);
    if (!refusal.empty() && candidates.refusals.find(entry) == std::string::npos)
      candidates.refusals += (candidates.refusals.empty() ? "" : "; ") + entry;
    return refusal.empty();
  };
  const Backend& backend = backend_for(platform);
  // No timing decides how a pass is rounded, or whether its neighbours' work is done apart.
  auto merit = [&](const Engine* engine) {
    return 4 * (pass.in_fp8() && engine->has_fp8()) +
           2 * (pass.neighbours && engine->serves_neighbours) +
           (pass.neighbours.kernel_norm && engine->standardises);
  };
  int most_merit = 0;
  for (const Engine* engine : backend.engines) {
    if (merit(engine) > most_merit && is_taken_by(engine)) most_merit = merit(engine);
  }
  std::multimap<double, const Engine*> ranked;
  std::vector<const Engine*> unasked;
  for (const Engine* engine : backend.engines) {
    if (!is_taken_by(engine)) continue;
    if (candidates.cost <= least_cost(pass) || merit(engine) < most_merit)
      unasked.push_back(engine);
    else
      ranked.emplace(cost_on(*engine, pass), engine), candidates.cost = ranked.begin()->first;
  }
  bool has_opaque = false;
  for (const auto& [cost, engine] : ranked) {
    const bool is_close =
        candidates.cost > least_cost(pass) && cost < kSlowestWorthTiming * candidates.cost;
    if (candidates.tuned.empty() || is_close)
      candidates.tuned.push_back(engine), has_opaque |= engine->is_opaque();
    else if (has_opaque && !engine->is_opaque() && !candidates.fallback)
      candidates.fallback = engine;
    else
      candidates.backups.push_back(engine);
  }
  candidates.backups.insert(candidates.backups.end(), unasked.begin(), unasked.end());
  if (is_taken_by(backend.reference)) candidates.last_resort = backend.reference;
  return candidates;
}

bool is_absorbed(const Pass& pass, const Candidates& candidates) {
  const Engine* engine = candidates.tuned.empty() ? nullptr : candidates.tuned[0];
  return engine && (pass.epilogue || pass.neighbours) &&
         (!pass.epilogue || engine->absorbs(pass)) &&
         (!pass.neighbours || engine->serves_neighbours) &&
         (!pass.neighbours.kernel_norm || engine->standardises);
}

}  // namespace jaxconv::conv
