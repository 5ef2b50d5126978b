#include "conv/plan_cache.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <map>
#include <mutex>

#include "conv/allowance.h"
#include "conv/backend.h"
#include "device/cuda/services.h"
#include "runtime/disk_cache.h"
#include "runtime/lru_cache.h"
#include "runtime/site.h"

namespace jaxconv::conv {
namespace {

// A layer has three.
constexpr size_t kCachedPlans = 2048;
constexpr size_t kRecords = 256;
// Looking for free memory on every execution would slow a step down.
constexpr std::chrono::seconds kRetryPeriod{1};

using Clock = std::chrono::steady_clock;
using Key = std::vector<int64_t>;

// What devices of one model share of a pass. A plan itself belongs to one device.
struct Verdict {
  std::mutex mutex;  // Held while choosing, so that the others wait for the answer.
  std::string plan;  // Empty until one has chosen for good.
};

struct Entry {
  std::shared_ptr<Verdict> verdict;
  std::mutex mutex;  // Held while choosing, so that a pass is tuned once and others need not wait.
  std::shared_ptr<const Plan> plan;
  bool is_provisional = false;
};

// What a prepared or captured call keeps. Its entry is not idle.
struct Held {
  std::shared_ptr<Entry> entry;
  std::shared_ptr<const Plan> plan;
};

struct Cache {
  std::mutex mutex;
  LruCache<Key, Entry> entries;
  std::map<std::string, std::weak_ptr<Verdict>> verdicts;
  Allowance allowance;
  size_t limit = kCachedPlans;
  int64_t choices = 0;
  std::atomic<bool> reads_disk = true;
  std::atomic<int64_t> epoch = 0;
  std::atomic<Clock::time_point> next_retry = Clock::time_point::max();
  std::deque<PlanRecord> records;
  std::atomic<const Tuner*> tuner = &kTuner;
};

// Never destroyed: plans must not outlive the libraries that made them, which may unload first.
Cache& cache() {
  static Cache* instance = new Cache;
  return *instance;
}

Key key_of(const Pass& pass, int64_t workspace_bytes) {
  Key key = pass.key();
  key.push_back(workspace_bytes);
  return key;
}

std::shared_ptr<Entry> entry_for(Key key, bool may_evict) {
  std::vector<std::shared_ptr<Entry>> evicted;  // destroyed outside the lock
  const std::lock_guard lock(cache().mutex);
  bool is_new = false;
  const std::shared_ptr<Entry> entry =
      cache().entries.get(std::move(key), [&] { return is_new = true, std::make_shared<Entry>(); });
  // The new entry is not idle yet, but will be.
  if (is_new && may_evict) evicted = cache().entries.evict(cache().limit - 1);
  return entry;
}

std::shared_ptr<Verdict> verdict_for(const std::string& key) {
  const std::lock_guard lock(cache().mutex);
  auto& verdicts = cache().verdicts;
  for (auto i = verdicts.begin(); i != verdicts.end();)
    i = i->second.expired() ? verdicts.erase(i) : ++i;
  std::weak_ptr<Verdict>& slot = verdicts[key];
  std::shared_ptr<Verdict> verdict = slot.lock();
  if (!verdict) slot = verdict = std::make_shared<Verdict>();
  return verdict;
}

bool has_time(Tuning tuning) {
  const std::lock_guard lock(cache().mutex);
  return tuning == Tuning::kInFull || cache().allowance.is_left(Clock::now());
}

void choose(Entry& entry, const Pass& pass, int64_t workspace_bytes, const Context& context,
            Tuning tuning) {
  const std::string key =
      concat(to_tuple(key_of(pass, workspace_bytes)), " ", backend_for(context.platform).setting());
  if (!entry.verdict) entry.verdict = verdict_for(key);
  const std::lock_guard choosing(entry.verdict->mutex);
  std::string& known = entry.verdict->plan;
  if (known.empty() && cache().reads_disk)
    known = disk_cache::read(disk_cache::Kind::kPlan, key).value_or("");
  const Terms terms{tuning != Tuning::kNone, has_time(tuning), {}, known};
  if (const std::lock_guard lock(cache().mutex); tuning == Tuning::kBounded)
    cache().allowance.start(Clock::now());
  Choice choice = cache().tuner.load()->choose(pass, workspace_bytes, context, terms);
  if (!choice.is_provisional) known = choice.plan.name;
  if (choice.is_worth_keeping) disk_cache::write(disk_cache::Kind::kPlan, key, known);
  entry.plan = std::make_shared<Plan>(std::move(choice.plan));
  entry.is_provisional = choice.is_provisional;

  const std::lock_guard lock(cache().mutex);
  if (tuning == Tuning::kBounded) cache().allowance.end(Clock::now());
  ++cache().choices;
  cache().records.push_back(std::move(choice.record));
  if (cache().records.size() > kRecords) cache().records.pop_front();
}

Held look_up(const Pass& pass, int64_t workspace_bytes, const Context& context, Tuning tuning) {
  const bool may_tune = tuning != Tuning::kNone;
  Key key = key_of(pass, workspace_bytes);
  key.insert(key.end(), {int(context.platform), backend_for(context.platform).current_device()});
  // Plans are not destroyed while a CUDA graph may be under capture.
  const auto entry = entry_for(std::move(key), may_tune || context.platform == Platform::kCpu);
  const std::lock_guard choosing(entry->mutex);
  if (!entry->plan || (entry->is_provisional && may_tune && has_time(tuning) &&
                       cache().tuner.load()->can_try(pass, workspace_bytes, context.platform)))
    choose(*entry, pass, workspace_bytes, context, tuning);
  if (Clock::time_point never = Clock::time_point::max(); entry->is_provisional)
    cache().next_retry.compare_exchange_strong(never, Clock::now() + kRetryPeriod);
  return {entry, entry->plan};
}

}  // namespace

std::shared_ptr<const Plan> plan_for(const Pass& pass, int64_t workspace_bytes,
                                     const Context& context, Tuning tuning) {
  auto find = [&] { return look_up(pass, workspace_bytes, context, tuning); };
  if (tuning != Tuning::kNone || context.platform == Platform::kCpu || !cuda::is_capturing(context))
    return find().plan;
  // A call has one pass that writes each tensor.
  return context.belongings
      ->get<Held>({cuda::current_ordinal(), int(pass.writes)},
                  [&] { return std::make_shared<Held>(find()); })
      ->plan;
}

void limit_cached_plans(size_t count) {
  const std::lock_guard lock(cache().mutex);
  cache().limit = count ?: kCachedPlans;
}

void ignore_kept_plans() { cache().reads_disk = false; }

void use_tuner(const Tuner& tuner) { cache().tuner = &tuner; }

void forget_plans() {
  const std::lock_guard lock(cache().mutex);
  cache().entries.clear();
  cache().verdicts.clear();
  ++cache().epoch;
}

int64_t plan_epoch() {
  constexpr Clock::time_point kNever = Clock::time_point::max();
  if (const Clock::time_point due = cache().next_retry; due != kNever && due <= Clock::now()) {
    cache().next_retry = kNever;
    ++cache().epoch;
  }
  return cache().epoch;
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
