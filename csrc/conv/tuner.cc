#include "conv/tuner.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "conv/backend.h"
#include "conv/costs.h"
#include "conv/planner.h"

namespace jaxconv::conv {
namespace {

constexpr int kPlansToAudit = 40;
// Loading one of cuDNN's kernels takes longer than timing it. Where another engine is as promising,
// its later plans seldom win.
constexpr int kPlansAmongRivals = 4;
// A fallback takes a second to compile. It is timed once the best plan takes this many times
// its estimate.
constexpr double kDisappointment = 1.05;

std::string describe(const Pass& pass) {
  constexpr const char* kWritten[] = {"output", "input", "kernel"};
  const Geometry& g = pass.geometry;
  return concat(kWritten[int(pass.writes)], " of ", pass.dtype, " batch=", pass.batch,
                " input=", to_tuple(g.per_axis(&Axis::input)), " channels=", g.in_channels, "->",
                g.out_channels, " groups=", g.groups,
                " kernel=", to_tuple(g.per_axis(&Axis::kernel)),
                " stride=", to_tuple(g.per_axis(&Axis::stride)), " instances=", pass.instances);
}

class Chooser {
 public:
  Chooser(const Pass& pass, int64_t workspace_bytes, const Context& context, const Terms& terms)
      : record_{describe(pass)},
        pass_(pass),
        workspace_bytes_(workspace_bytes),
        context_(context),
        terms_(terms),
        backend_(backend_for(context.platform)),
        candidates_(candidates_for(pass, context.platform)) {}

  Choice choose() {
    std::optional<Plan> plan = first_sound(terms_.preferred);
    if (!plan) plan = named(terms_.known);
    const bool is_open = !plan;
    const bool tunes = backend_.time_plans && pass_.numerics.tunes();
    const bool may_time = terms_.may_try && terms_.may_time;
    if (!plan && tunes && may_time) plan = timed();
    is_provisional_ |= !plan && tunes && !may_time;
    if (!plan) plan = untimed();
    require(bool(plan), "no engine has a sound plan (", candidates_.refusals, ")");
    record_.chosen = plan->name;
    return {*plan, record_, is_provisional_, is_open && has_tried_ && !is_provisional_};
  }

 private:
  std::vector<Plan> plans_of(const Engine* engine, int limit) const {
    return engine->plans(pass_, workspace_bytes_, limit);
  }

  std::optional<Plan> untimed() {
    std::vector<Plan> last_resorts;
    for (const Engine* engine : candidates_.all()) {
      for (int limit : {1, kPlansToAudit}) {
        std::vector<Plan> plans;
        for (Plan& plan : plans_of(engine, limit))
          (plan.is_last_resort || engine == candidates_.last_resort ? last_resorts : plans)
              .push_back(std::move(plan));
        if (const auto plan = first_sound(plans)) return plan;
        if (plans.empty()) break;
      }
    }
    return first_sound(last_resorts);
  }

  std::optional<Plan> named(const std::string& name) const {
    for (const Engine* engine : candidates_.all()) {
      if (name.rfind(engine->name, 0) != 0) continue;  // A plan's name starts with its engine's.
      for (Plan& plan : engine->plans_named ? engine->plans_named(pass_, workspace_bytes_, name)
                                            : plans_of(engine, kPlansToTime)) {
        if (plan.name == name) return std::move(plan);
      }
    }
    return std::nullopt;
  }

  std::optional<Plan> timed() {
    std::vector<Plan> plans;
    for (const Engine* engine : candidates_.tuned) {
      const bool is_rivalled = engine->is_opaque() && candidates_.tuned.size() > 1;
      for (Plan& plan : plans_of(engine, is_rivalled ? kPlansAmongRivals : kPlansToTime))
        plans.push_back(std::move(plan));
    }
    const Engine* fallback = candidates_.fallback;
    if (plans.size() < 2 && !fallback) return std::nullopt;
    const std::optional<Plan> best = first_sound(fastest_first(plans));
    if (!fallback || is_provisional_) return best;
    if (best && microseconds_of(*best) < kDisappointment * cost_on(*fallback, pass_)) return best;
    plans = plans_of(fallback, kPlansToTime);
    if (best) plans.insert(plans.begin(), *best);
    const std::optional<Plan> better = first_sound(fastest_first(plans));
    return better ? better : best;
  }

  float microseconds_of(const Plan& plan) const {
    const auto& times = record_.microseconds;
    return std::find_if(times.begin(), times.end(), [&](auto& t) { return t.first == plan.name; })
        ->second;
  }

  // Without those that fail. Empty if they cannot be timed.
  std::vector<Plan> fastest_first(const std::vector<Plan>& plans) {
    if (plans.empty()) return {};
    const std::vector<float> times = backend_.time_plans(pass_, plans, workspace_bytes_, context_);
    has_tried_ = true, is_provisional_ |= times.empty();
    if (times.empty()) return {};
    std::vector<Plan> sorted;
    std::vector<size_t> order(plans.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](size_t a, size_t b) { return times[a] < times[b]; });
    for (size_t i : order) {
      record_.microseconds.emplace_back(plans[i].name, times[i]);
      if (std::isfinite(times[i]))
        sorted.push_back(plans[i]);
      else
        record_.rejected.push_back(plans[i].name);
    }
    return sorted;
  }

  std::optional<Plan> first_sound(const std::vector<Plan>& plans) {
    for (const Plan& plan : plans) {
      if (std::count(record_.rejected.begin(), record_.rejected.end(), plan.name)) continue;
      if (plan.trust == Trust::kFull) return plan;
      const std::optional<bool> passed =
          terms_.may_try ? backend_.audit(pass_, plan, workspace_bytes_, context_) : std::nullopt;
      has_tried_ = true, is_provisional_ |= !passed;
      if (passed.value_or(plan.trust == Trust::kUsuallyRight)) return plan;
      record_.rejected.push_back(plan.name);
    }
    return std::nullopt;
  }

  PlanRecord record_;
  bool is_provisional_ = false, has_tried_ = false;
  const Pass& pass_;
  const int64_t workspace_bytes_;
  const Context& context_;
  const Terms& terms_;
  const Backend& backend_;
  const Candidates candidates_;
};

}  // namespace

Choice choose_plan(const Pass& pass, int64_t workspace_bytes, const Context& context, Terms terms) {
  return Chooser(pass, workspace_bytes, context, terms).choose();
}

bool can_try(const Pass& pass, int64_t workspace_bytes, Platform platform) {
  return backend_for(platform).can_try(pass, workspace_bytes);
}

}  // namespace jaxconv::conv
