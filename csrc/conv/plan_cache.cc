#include "conv/plan_cache.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>

#include "common/cuda/services.h"
#include "conv/backend.h"

namespace jaxconv::conv {
namespace {

// A layer has three. JAXCONV_CACHED_PLANS overrides it.
constexpr size_t kCachedPlans = 2048;
constexpr size_t kRecords = 256;

using Key = std::vector<int64_t>;

struct Entry {
  std::mutex mutex;  // Held while choosing, so that a pass is tuned once and others need not wait.
  std::optional<Plan> plan;
  int64_t last_use = 0;
};

struct Cache {
  std::mutex mutex;
  std::map<Key, std::shared_ptr<Entry>> entries;
  int64_t uses = 0, choices = 0;
  std::atomic<int64_t> epoch = 0;
  std::deque<PlanRecord> records;
  PlanOverride override;

  // The limit is on idle plans, which no call or CUDA graph holds. A graph needs its plans' code,
  // and XLA can only update it with the same kernels.
  std::vector<std::shared_ptr<Entry>> evict_excess() {
    static const long long asked = atoll(getenv("JAXCONV_CACHED_PLANS") ?: "");
    const size_t limit = asked > 0 ? asked : kCachedPlans;
    std::vector<decltype(entries)::iterator> idle;
    for (auto i = entries.begin(); i != entries.end(); ++i) {
      if (i->second.use_count() == 1) idle.push_back(i);
    }
    if (idle.size() < limit) return {};
    const auto last = idle.end() - limit;  // This leaves a place for the newest entry.
    std::nth_element(idle.begin(), last, idle.end(),
                     [](auto a, auto b) { return a->second->last_use < b->second->last_use; });
    std::vector<std::shared_ptr<Entry>> evicted;
    for (auto i = idle.begin(); i <= last; ++i) evicted.push_back(entries.extract(*i).mapped());
    ++epoch;
    return evicted;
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

}  // namespace

std::shared_ptr<const Plan> plan_for(const Pass& pass, int64_t workspace_bytes,
                                     const Context& context, bool may_tune) {
  Key key = key_of(pass, workspace_bytes, context.platform);
  std::shared_ptr<Entry> entry;
  std::vector<std::shared_ptr<Entry>> evicted;  // destroyed outside the lock
  PlanOverride override;
  {
    const std::lock_guard lock(cache().mutex);
    override = cache().override;
    key.push_back(override.rank);
    key.insert(key.end(), override.prefix.begin(), override.prefix.end());
    std::shared_ptr<Entry>& slot = cache().entries[std::move(key)];
    const bool is_new = !slot;
    entry = is_new ? slot = std::make_shared<Entry>() : slot;
    entry->last_use = ++cache().uses;
    // Not while a CUDA graph may be under capture.
    if (is_new && (may_tune || context.platform == Platform::kCpu))
      evicted = cache().evict_excess();
  }
  const std::lock_guard choosing(entry->mutex);
  if (!entry->plan) {
    auto [plan, record] = choose_plan(pass, workspace_bytes, context, may_tune, override);
    entry->plan = std::move(plan);
    const std::lock_guard lock(cache().mutex);
    ++cache().choices;
    cache().records.push_back(std::move(record));
    if (cache().records.size() > kRecords) cache().records.pop_front();
  }
  if (!may_tune && context.platform == Platform::kCuda) cuda::keep_while_captured(entry, context);
  return {entry, &*entry->plan};
}

void override_plans(const PlanOverride& override) {
  const std::lock_guard lock(cache().mutex);
  cache().override = override;
  ++cache().epoch;
}

int64_t plan_epoch() { return cache().epoch; }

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
