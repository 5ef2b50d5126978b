// Ranks a platform's engines for a pass, by their costs. It needs no device.
#pragma once

#include <cmath>

#include "conv/engine.h"

namespace jaxconv::conv {

struct Candidates {
  std::vector<const Engine*> tuned;  // worth timing, the cheapest first
  double cost = INFINITY;            // of the first
  // For when an opaque engine among those disappoints. The workspace has room for it.
  const Engine* fallback = nullptr;
  std::vector<const Engine*> backups;   // for when none has a plan; they declare no workspace
  const Engine* last_resort = nullptr;  // right, but slow
  std::string refusals;                 // of the other engines

  const Engine* cheapest() const { return std::isfinite(cost) ? tuned[0] : nullptr; }

  std::vector<const Engine*> all() const {
    std::vector<const Engine*> all = tuned;
    if (fallback) all.push_back(fallback);
    all.insert(all.end(), backups.begin(), backups.end());
    if (last_resort) all.push_back(last_resort);
    return all;
  }
};

Candidates candidates_for(const Pass& pass, Platform platform);

// Whether an engine that is likely to get the pass does its epilogue, and its work for its
// neighbours.
bool is_absorbed(const Pass& pass, const Candidates& candidates);

}  // namespace jaxconv::conv
