// Which engines take a pass. Host code: it needs no GPU.
#pragma once

#include "conv/engine.h"

namespace jaxconv::conv {

struct Candidates {
  std::vector<const Engine*> tuned;     // in order of preference
  const Engine* last_resort = nullptr;  // right, but slow
  std::string refusals;                 // of the other engines

  // Whether an engine that is likely to win does the pass's Ending in its own kernel.
  bool finish(const Pass& pass) const;
};

// The best engine for a call's first pass, if it can do the whole call.
const Engine* fusing_engine(const Problem& problem, const Pass& first, Platform platform);

Candidates candidates_for(const Pass& pass, Platform platform);

}  // namespace jaxconv::conv
