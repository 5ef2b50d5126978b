#include "conv/selection.h"

namespace jaxconv::conv {

extern const Engine kCudnnEngine, kCudaDirectEngine, kCpuDepthwiseEngine, kCpuDirectEngine;

Candidates candidates_for(const Pass& pass, Platform platform) {
  static const std::vector<const Engine*> kCudaEngines = {&kCudnnEngine};
  static const std::vector<const Engine*> kCpuEngines = {&kCpuDepthwiseEngine};

  Candidates candidates;
  auto takes = [&](const Engine* engine) {
    const std::string refusal = engine->refusal(pass);
    if (refusal.empty()) return true;
    candidates.refusals +=
        concat(candidates.refusals.empty() ? "" : "; ", engine->name, ": ", refusal);
    return false;
  };
  const bool cuda = platform == Platform::kCuda;
  for (const Engine* engine : cuda ? kCudaEngines : kCpuEngines) {
    if (takes(engine)) candidates.tuned.push_back(engine);
  }
  const Engine* direct = cuda ? &kCudaDirectEngine : &kCpuDirectEngine;
  if (takes(direct)) candidates.last_resort = direct;
  return candidates;
}

}  // namespace jaxconv::conv
