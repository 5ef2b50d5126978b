#include "conv/plan_cache.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>

#include "conv/backend.h"
#include "conv/selection.h"

namespace jaxconv::conv {
namespace {

// Of each engine. cuDNN's heuristics rarely rank the fastest plan lower than this.
constexpr int kPlansToTime = 10;

using Key = std::vector<int64_t>;

struct Entry {
  std::mutex mutex;  // Held while choosing, so that a pass is tuned once and others need not wait.
  std::shared_ptr<const Plan> plan;
};

struct Cache {
  std::mutex mutex;
  std::map<Key, Entry> entries;
  std::vector<PlanRecord> records;
};

// Never destroyed: plans must not outlive the libraries that made them, which may unload first.
Cache& cache() {
  static Cache* instance = new Cache;
  return *instance;
}

Key key_of(const Pass& pass, int64_t workspace_bytes, Platform platform) {
  Key key = pass.geometry.key();
  key.insert(key.end(), {int(platform), backend_for(platform).current_device(), workspace_bytes,
                         int(pass.writes), int(pass.dtype), pass.batch, pass.instances,
                         pass.numerics.tf32, pass.numerics.deterministic, pass.numerics.autotune});
  return key;
}

std::string describe(const Pass& pass) {
  constexpr const char* kWritten[] = {"output", "input", "kernel"};
  const Geometry& g = pass.geometry;
  return concat(kWritten[int(pass.writes)], " of ", pass.dtype, " batch=", pass.batch,
                " input=", to_tuple(g.per_axis(&Axis::input)), " channels=", g.in_channels, "->",
                g.out_channels, " groups=", g.groups,
                " kernel=", to_tuple(g.per_axis(&Axis::kernel)),
                " stride=", to_tuple(g.per_axis(&Axis::stride)), " instances=", pass.instances);
}

Plan choose(const Pass& pass, int64_t workspace_bytes, const Context& context, bool tune,
            PlanRecord& record) {
  const Candidates candidates = candidates_for(pass, context.platform);
  std::vector<Plan> plans;
  for (const Engine* engine : candidates.tuned) {
    if (!tune && !plans.empty()) break;
    for (Plan& plan : engine->plans(pass, workspace_bytes, tune ? kPlansToTime : 1)) {
      plans.push_back(std::move(plan));
    }
  }
  if (plans.size() > 1) {
    const std::vector<float> times =
        backend_for(context.platform).time_plans(pass, plans, workspace_bytes, context);
    if (times.empty()) return plans.front();
    for (size_t i = 0; i < times.size(); ++i)
      record.microseconds.emplace_back(plans[i].name, times[i]);
    const auto fastest = std::min_element(times.begin(), times.end());
    if (std::isfinite(*fastest)) return plans[fastest - times.begin()];
    plans.clear();
  }
  if (plans.empty() && candidates.last_resort) {
    plans = candidates.last_resort->plans(pass, workspace_bytes, 1);
  }
  require(!plans.empty(), "no engine has a plan (", candidates.refusals, ")");
  return plans.front();
}

}  // namespace

std::shared_ptr<const Plan> plan_for(const Pass& pass, int64_t workspace_bytes,
                                     const Context& context, bool may_tune) {
  Key key = key_of(pass, workspace_bytes, context.platform);
  Entry* entry;
  {
    const std::lock_guard lock(cache().mutex);
    entry = &cache().entries[std::move(key)];
  }
  const std::lock_guard choosing(entry->mutex);
  if (!entry->plan) {
    const bool tune = may_tune && pass.numerics.autotune && !pass.numerics.deterministic;
    PlanRecord record{describe(pass), "", {}};
    entry->plan = std::make_shared<Plan>(choose(pass, workspace_bytes, context, tune, record));
    record.chosen = entry->plan->name;
    const std::lock_guard lock(cache().mutex);
    cache().records.push_back(std::move(record));
  }
  return entry->plan;
}

std::vector<PlanRecord> plan_records() {
  const std::lock_guard lock(cache().mutex);
  return cache().records;
}

}  // namespace jaxconv::conv
