#include "conv/plan_cache.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>

#include "conv/backend.h"
#include "conv/selection.h"

namespace jaxconv::conv {
namespace {

// Of each engine. cuDNN's heuristics rarely rank the fastest plan lower than this.
constexpr int kPlansToTime = 10;

// A layer has three. JAXCONV_CACHED_PLANS overrides it.
constexpr size_t kCachedPlans = 2048;
constexpr size_t kRecords = 256;

using Key = std::vector<int64_t>;

struct Entry {
  std::mutex mutex;  // Held while choosing, so that a pass is tuned once and others need not wait.
  std::shared_ptr<const Plan> plan;
  int64_t last_use = 0;
};

struct Cache {
  std::mutex mutex;
  std::map<Key, std::shared_ptr<Entry>> entries;
  int64_t uses = 0, choices = 0;
  std::deque<PlanRecord> records;
  PlanOverride override;

  // Whoever is using the entry keeps it alive, as does a CUDA graph that needs its plan.
  std::shared_ptr<Entry> evict_if_full() {
    static const long long asked = atoll(getenv("JAXCONV_CACHED_PLANS") ?: "");
    if (entries.size() <= (asked > 0 ? asked : kCachedPlans)) return nullptr;
    const auto oldest = std::min_element(entries.begin(), entries.end(), [](auto& a, auto& b) {
      return a.second->last_use < b.second->last_use;
    });
    return entries.extract(oldest).mapped();
  }
};

// Never destroyed: plans must not outlive the libraries that made them, which may unload first.
Cache& cache() {
  static Cache* instance = new Cache;
  return *instance;
}

Key key_of(const Pass& pass, int64_t workspace_bytes, Platform platform) {
  Key key = pass.geometry.key();
  key.insert(key.end(),
             {int(platform), backend_for(platform).current_device(), workspace_bytes,
              int(pass.writes), int(pass.dtype), pass.batch, pass.instances, pass.wants_finish,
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

// The overriding engine's plan, if it has any.
std::optional<Plan> overridden(const Pass& pass, int64_t workspace_bytes, Platform platform,
                               const PlanOverride& override) {
  Candidates candidates = candidates_for(pass, platform);
  candidates.tuned.push_back(candidates.last_resort);
  for (const Engine* engine : candidates.tuned) {
    if (!engine || override.prefix.rfind(engine->name, 0) != 0) continue;
    const int limit =
        override.prefix == engine->name ? override.rank % kPlansToTime + 1 : kPlansToTime;
    std::vector<Plan> plans;
    for (Plan& plan : engine->plans(pass, workspace_bytes, limit)) {
      if (plan.name.rfind(override.prefix, 0) == 0) plans.push_back(std::move(plan));
    }
    if (!plans.empty()) return plans[override.rank % kPlansToTime % plans.size()];
  }
  return {};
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
  std::shared_ptr<Entry> entry, evicted;
  PlanOverride override;
  {
    const std::lock_guard lock(cache().mutex);
    override = cache().override;
    key.push_back(override.rank);
    key.insert(key.end(), override.prefix.begin(), override.prefix.end());
    std::shared_ptr<Entry>& slot = cache().entries[std::move(key)];
    entry = slot ? slot : slot = std::make_shared<Entry>();
    entry->last_use = ++cache().uses;
    // Not while a CUDA graph may be under capture.
    if (may_tune || context.platform == Platform::kCpu) evicted = cache().evict_if_full();
  }
  const std::lock_guard choosing(entry->mutex);
  if (!entry->plan) {
    const bool tune = may_tune && pass.numerics.autotune && !pass.numerics.deterministic;
    PlanRecord record{describe(pass), "", {}};
    const auto forced = overridden(pass, workspace_bytes, context.platform, override);
    entry->plan = std::make_shared<Plan>(
        forced ? *forced : choose(pass, workspace_bytes, context, tune, record));
    record.chosen = entry->plan->name;
    const std::lock_guard lock(cache().mutex);
    ++cache().choices;
    cache().records.push_back(std::move(record));
    if (cache().records.size() > kRecords) cache().records.pop_front();
  }
  return entry->plan;
}

void override_plans(const PlanOverride& override) {
  const std::lock_guard lock(cache().mutex);
  cache().override = override;
}

int64_t plan_count() {
  const std::lock_guard lock(cache().mutex);
  return cache().choices;
}

std::vector<PlanRecord> plan_records(int64_t start) {
  const std::lock_guard lock(cache().mutex);
  const auto& records = cache().records;
  return {records.end() - std::clamp<int64_t>(cache().choices - start, 0, records.size()),
          records.end()};
}

}  // namespace jaxconv::conv
