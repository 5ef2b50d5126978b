#include "conv/selection.h"

namespace jaxconv::conv {

extern const Engine kBandedEngine, kDepthwiseEngine, kNarrowEngine, kCudnnEngine, kCudaDirectEngine;
extern const Engine kCudaPlanarEngine, kCpuDepthwiseEngine, kCpuPlanarEngine, kCpuDirectEngine;

static const std::vector<const Engine*>& tuned_engines(Platform platform) {
  static const std::vector<const Engine*> kCuda = {&kBandedEngine, &kDepthwiseEngine,
                                                   &kNarrowEngine, &kCudnnEngine};
  static const std::vector<const Engine*> kCpu = {&kCpuDepthwiseEngine};
  return platform == Platform::kCuda ? kCuda : kCpu;
}

const Engine* fusing_engine(const Problem& problem, const Pass& first, Platform platform) {
  for (const Engine* engine : tuned_engines(platform)) {
    if (first.geometry.planar || !engine->refusal(first).empty()) continue;
    return engine->fusion && !engine->fusion->select(problem).engines.empty() ? engine : nullptr;
  }
  return nullptr;
}

Candidates candidates_for(const Pass& pass, Platform platform) {
  if (pass.geometry.planar) {
    const Engine* engine = platform == Platform::kCpu ? &kCpuPlanarEngine : &kCudaPlanarEngine;
    const std::string refusal = engine->refusal(pass);
    return refusal.empty() ? Candidates{{engine}} : Candidates{{}, nullptr, "planar: " + refusal};
  }
  Candidates candidates;
  auto takes = [&](const Engine* engine) {
    const std::string refusal = engine->refusal(pass);
    if (refusal.empty()) return true;
    candidates.refusals +=
        concat(candidates.refusals.empty() ? "" : "; ", engine->name, ": ", refusal);
    return false;
  };
  for (const Engine* engine : tuned_engines(platform)) {
    if (!takes(engine)) continue;
    candidates.tuned.push_back(engine);
    if (engine->unrivalled) break;
  }
  std::stable_partition(
      candidates.tuned.begin(), candidates.tuned.end(),
      [&](const Engine* engine) { return !engine->leads || engine->leads(pass); });
  const Engine* direct = platform == Platform::kCuda ? &kCudaDirectEngine : &kCpuDirectEngine;
  if (takes(direct)) candidates.last_resort = direct;
  return candidates;
}

}  // namespace jaxconv::conv
