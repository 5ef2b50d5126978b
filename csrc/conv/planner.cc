#include "conv/planner.h"

namespace jaxconv::conv {

extern const Engine kBandedEngine, kDepthwiseEngine, kGemmEngine, kCudnnEngine,
    kCudaReferenceEngine;
extern const Engine kCudaPlanarEngine, kCpuDepthwiseEngine, kCpuPlanarEngine, kCpuReferenceEngine;

static const std::vector<const Engine*>& tuned_engines(Platform platform) {
  static const std::vector<const Engine*> kCuda = {&kBandedEngine, &kDepthwiseEngine, &kGemmEngine,
                                                   &kCudnnEngine};
  static const std::vector<const Engine*> kCpu = {&kCpuDepthwiseEngine};
  return platform == Platform::kCuda ? kCuda : kCpu;
}

const Engine* fusing_engine(const Problem& problem, const Pass& first, Platform platform) {
  if (first.geometry.planar) return nullptr;
  // This runs for every call, and wording a refusal is slow, so the engines that fuse go first.
  auto takes = [&](const Engine* engine) { return engine->refusal(first).empty(); };
  const auto& engines = tuned_engines(platform);
  const auto found = std::find_if(engines.begin(), engines.end(), [&](const Engine* engine) {
    return engine->fusion && takes(engine);
  });
  if (found == engines.end() || std::any_of(engines.begin(), found, takes)) return nullptr;
  return (*found)->fusion->select(problem).engines.empty() ? nullptr : *found;
}

bool Candidates::finish(const Pass& pass) const {
  return pass.ending && std::any_of(tuned.begin(), tuned.end(), [&](const Engine* engine) {
           return (!engine->leads || engine->leads(pass)) && engine->finishes &&
                  engine->finishes(pass);
         });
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
  const Engine* reference =
      platform == Platform::kCuda ? &kCudaReferenceEngine : &kCpuReferenceEngine;
  if (takes(reference)) candidates.last_resort = reference;
  return candidates;
}

}  // namespace jaxconv::conv
