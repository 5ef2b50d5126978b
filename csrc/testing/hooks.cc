#include "testing/hooks.h"

#include <cstdlib>
#include <mutex>
#include <random>

#include "conv/allowance.h"
#include "conv/plan_cache.h"
#include "conv/planner.h"
#include "device/cuda/services.h"
#include "runtime/boundary.h"
#include "runtime/memory.h"

namespace jaxconv::testing {
namespace {

constexpr int kMostElementsOff = 17, kSlackBytes = kMostElementsOff * sizeof(double);

// A test changes these between calls.
bool poisons = false, is_memory_withheld = false;
unsigned displacement_seed = 0, forced_rank = 0;
std::string forced_prefix;

thread_local bool executes = false;

// Results and workspace start as NaN, so that what is never written shows.
void run_poisoned(const RunShard& run, const Call& call, const Context& context) {
  executes = true;
  const std::shared_ptr<bool> at_end(&executes, [](bool* flag) { *flag = false; });
  auto poison_and_run = [&](const Call& shard, const Context&) {
    for (const Buffer& buffer : shard.signature.buffers) {
      if (poisons && buffer.is_result && buffer.bytes())
        fill(shard.address(buffer), 0xff, buffer.bytes(), context);
    }
    run(shard, context);
  };
  run_on_views(poison_and_run, call, context);
}

// Each buffer has a room, in which it starts a few elements in. A result may move in with an
// operand instead.
void run_displaced(const RunShard& run, const Call& call, const Context& context) {
  std::mt19937 random(displacement_seed);
  const auto& buffers = call.signature.buffers;
  auto bytes = [&](size_t i) { return call.signature.shards * buffers[i].bytes(); };
  auto moves = [&](size_t i) { return buffers[i].name != "workspace"; };
  int64_t room_bytes = 0;
  for (size_t i = 0; i < buffers.size(); ++i) room_bytes = greater(room_bytes, moves(i) * bytes(i));
  room_bytes = round_up(room_bytes + kSlackBytes, kWorkspaceAlignment);
  const Loan rooms(-1, buffers.size() * room_bytes, context);

  Call moved = call;
  std::vector<size_t> operands;  // that have their room to themselves
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (!moves(i)) continue;
    size_t room = i;
    if (!buffers[i].is_result) {
      operands.insert(operands.begin() + random() % (operands.size() + 1), i);
    } else if (!operands.empty() && random() % 2) {
      room = operands.back();
      operands.pop_back();
    }
    const int64_t elements_off = random() % 3 ? random() % kMostElementsOff : 0;
    moved.addresses[i] =
        rooms.data() + room * room_bytes + elements_off * size_of(buffers[i].dtype);
    if (!buffers[i].is_result) copy(moved.addresses[i], call.addresses[i], bytes(i), context);
  }
  run_poisoned(run, moved, context);
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (moves(i) && buffers[i].is_result)
      copy(call.addresses[i], moved.addresses[i], bytes(i), context);
  }
}

conv::Choice choose(const conv::Pass& pass, int64_t workspace_bytes, const Context& context,
                    conv::Terms terms) {
  std::vector<conv::Plan> plans;
  for (const conv::Engine* engine : conv::candidates_for(pass, context.platform).all()) {
    if (!plans.empty() || forced_prefix.rfind(engine->name, 0) != 0) continue;
    const int limit = forced_prefix == engine->name ? forced_rank + 1 : conv::kPlansToTime;
    for (conv::Plan& plan : engine->plans(pass, workspace_bytes, limit)) {
      if (plan.name.rfind(forced_prefix, 0) == 0) plans.push_back(std::move(plan));
    }
  }
  if (!plans.empty()) terms.preferred = {plans[forced_rank % plans.size()]};
  terms.may_try &= !is_memory_withheld;
  return conv::choose_plan(pass, workspace_bytes, context, terms);
}

constexpr conv::Tuner kTuner{
    choose, [](const conv::Pass&, int64_t, Platform) { return !is_memory_withheld; }};

int64_t workspace_of_passes(const conv::Problem& p) {
  return conv::plan_call(p, {Platform::kCuda}).workspace.bytes(p.batch) -
         p.batch * p.dz_bytes_per_sample();
}

}  // namespace

void apply_environment() {
  cuda::assumes_mps = getenv("JAXCONV_GPU_MPS");
  poisons = getenv("JAXCONV_POISON");
  displace_buffers(0);
  const int capability = atoi(getenv("JAXCONV_GPU_CAPABILITY") ?: "");
  if (capability != 80 && capability != 86) return;
  cuda::most_capability = capability;
  cuda::most_shared_bytes = (capability == 80 ? 164 : 100) * 1024;
  cuda::most_multiprocessors = capability == 80 ? 108 : 28;  // an A100, and an RTX 3060
}

void displace_buffers(unsigned seed) {
  displacement_seed = seed;
  boundary = seed ? run_displaced : poisons ? run_poisoned : run_on_views;
}

bool is_executing() { return executes; }

void force_plans(const std::string& prefix, unsigned rank) {
  forced_prefix = prefix, forced_rank = rank;
  conv::use_tuner(prefix.empty() ? conv::kTuner : kTuner);
  conv::forget_plans();
}

void withhold_memory(bool is_withheld) {
  is_memory_withheld = is_withheld;
  conv::use_tuner(is_withheld ? kTuner : conv::kTuner);
}

std::vector<bool> may_be_timed(const std::vector<std::pair<int, int>>& choices) {
  auto at = [](int seconds) { return conv::Allowance::Time(std::chrono::seconds(seconds)); };
  conv::Allowance allowance;
  std::vector<bool> answers;
  for (const auto& [start, end] : choices) {
    answers.push_back(allowance.is_left(at(start)));
    allowance.start(at(start));
    allowance.end(at(end));
  }
  return answers;
}

std::vector<std::string> engines_with_plans(const Call& call) {
  const conv::Problem p = conv::parse_problem(call, call.find("dy"));
  if (const conv::Engine* whole = conv::whole_call_engine(p, Platform::kCuda)) return {whole->name};
  const int64_t workspace = workspace_of_passes(p);
  std::vector<std::string> names;
  for (const conv::Step& step : conv::separate_steps(p, Platform::kCuda)) {
    auto has_plan = [&](const conv::Engine* engine) {
      if (engine->is_opaque()) return false;
      return engine->kernels ? !engine->kernels(step.pass, workspace).empty()
                             : !engine->plans(step.pass, workspace, 1).empty();
    };
    const conv::Candidates candidates = conv::candidates_for(step.pass, Platform::kCuda);
    auto engines = candidates.tuned;
    if (candidates.fallback) engines.push_back(candidates.fallback);
    const auto found = std::find_if(engines.begin(), engines.end(), has_plan);
    names.push_back(found == engines.end() ? "none" : (*found)->name);
  }
  return names;
}

std::vector<std::string> hold_plans(const Call& call) {
  static std::vector<conv::Plan> held;
  const conv::Problem p = conv::parse_problem(call, call.find("dy"));
  std::vector<std::string> names;
  for (const conv::Step& step : conv::separate_steps(p, Platform::kCuda)) {
    for (const conv::Engine* engine : conv::candidates_for(step.pass, Platform::kCuda).all()) {
      if (engine->is_opaque()) continue;
      for (conv::Plan& plan : engine->plans(step.pass, workspace_of_passes(p), 1))
        names.push_back(engine->name), held.push_back(std::move(plan));
    }
  }
  return names;
}

std::set<std::string> launched_kernels() {
  static std::mutex mutex;
  static std::set<std::string> symbols;
  cuda::launch_observer = [](const char* symbol) {
    const std::lock_guard lock(mutex);
    symbols.insert(symbol);
  };
  const std::lock_guard lock(mutex);
  return std::exchange(symbols, {});
}

}  // namespace jaxconv::testing
