// The plans of the passes that ran most recently, each chosen once per device.
#pragma once

#include <memory>

#include "conv/engine.h"

namespace jaxconv::conv {

// `may_tune` says that the caller is free to allocate and synchronise.
std::shared_ptr<const Plan> plan_for(const Pass& pass, int64_t workspace_bytes,
                                     const Context& context, bool may_tune);

struct PlanRecord {
  std::string pass, chosen;
  std::vector<std::pair<std::string, float>> microseconds;  // of each plan that was timed
};

// How many plans have been chosen, and the recent choices from number `start` on.
int64_t plan_count();
std::vector<PlanRecord> plan_records(int64_t start);

// For tests: until the next call, run this plan wherever there is one, untimed.
struct PlanOverride {
  std::string prefix;  // of the plans' names, which start with their engine's; empty for none
  unsigned rank = 0;   // modulo 10, and then the number of such plans
};

void override_plans(const PlanOverride& override);

}  // namespace jaxconv::conv
