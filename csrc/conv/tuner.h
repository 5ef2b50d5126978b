// Chooses one of the plans that the engines offer for a pass.
#pragma once

#include "conv/engine.h"

namespace jaxconv::conv {

struct PlanRecord {
  std::string pass, chosen;
  std::vector<std::pair<std::string, float>> microseconds;  // of each plan that was timed
  std::vector<std::string> rejected;                        // as failing, or by an audit
};

// For tests: run this plan wherever there is one, untimed.
struct PlanOverride {
  std::string prefix;  // of the plans' names, which start with their engine's; empty for none
  unsigned rank = 0;   // modulo 10, and then the number of such plans
};

struct Choice {
  Plan plan;
  PlanRecord record;
  bool is_provisional = false;  // it was made without a timing or an audit that was due
};

// `may_try` says that the caller is free to allocate and synchronise.
Choice choose_plan(const Pass& pass, int64_t workspace_bytes, const Context& context, bool may_try,
                   const PlanOverride& override);

}  // namespace jaxconv::conv
