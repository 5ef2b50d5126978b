// Runs a CUDA block on one CPU thread, with a fiber for each of its threads.
//
// The schedule is hostile. The warp with the highest priority runs until it must wait, so warps
// drift as far apart as their barriers allow. Priorities change at random.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

struct Index {
  unsigned x;
};
inline Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

inline constexpr int kLanes = 32, kMostThreads = 1024, kStackBytes = 128 << 10;
inline std::mt19937 chance;
inline bool lets_next_start;  // whether the latest kernel has said so
alignas(1024) inline char shared_memory[228 << 10];

using Action = std::function<void()>;

// A thread's asynchronous operations, in groups. Each takes effect at once, or as late as it may.
class Queue {
 public:
  void start(Action action) { is_eager_ ? action() : groups_.back().push_back(std::move(action)); }
  void commit() { groups_.emplace_back(); }

  void wait(size_t pending) {
    for (; groups_.size() > pending + 1; groups_.pop_front()) {
      for (const Action& action : groups_.front()) action();
    }
  }

 private:
  bool is_eager_ = chance() % 2;
  std::deque<std::vector<Action>> groups_{1};
};

struct Fiber {
  jmp_buf resume;
  bool has_started = false, has_ended = false;
  std::function<bool()> may_go_on;
  unsigned exchanges = 0;
  Queue copies, products;
};

struct Warp {
  unsigned arrivals = 0;
  char values[2][kLanes][16];
};

struct Rendezvous {
  int arrivals = 0, generation = 0;
  bool all = true, result = true;
};

struct Block {
  Action body;
  std::vector<Fiber> fibers;
  std::array<Warp, kMostThreads / kLanes> warps;
  Rendezvous barriers[16];
  jmp_buf scheduler;
};
inline Block* block;

inline Fiber& self() { return block->fibers[threadIdx.x]; }

inline void wait_until(std::function<bool()> holds) {
  self().may_go_on = std::move(holds);
  if (!_setjmp(self().resume)) _longjmp(block->scheduler, 1);
}

// Each lane's value, once the whole warp has come.
template <class T>
std::array<T, kLanes> exchange(T own) {
  Warp& warp = block->warps[threadIdx.x / kLanes];
  const unsigned round = ++self().exchanges;
  std::memcpy(warp.values[round % 2][threadIdx.x % kLanes], &own, sizeof(T)), ++warp.arrivals;
  wait_until([&warp, round] { return warp.arrivals >= round * kLanes; });
  std::array<T, kLanes> all;
  for (int i = 0; i < kLanes; ++i) std::memcpy(&all[i], warp.values[round % 2][i], sizeof(T));
  return all;
}

// At a hardware barrier. It returns whether `holds` did for all.
inline bool meet(int number, int threads, bool holds = true) {
  exchange(0);
  Rendezvous& barrier = block->barriers[number];
  const int generation = barrier.generation;
  barrier.all &= holds;
  if (++barrier.arrivals == threads) barrier = {0, generation + 1, true, barrier.all};
  wait_until([&barrier, generation] { return barrier.generation != generation; });
  return barrier.result;
}

// Returns whether the fiber could run.
[[gnu::noinline]] inline bool step(int thread) {
  static const auto stacks = std::make_unique<char[][kStackBytes]>(kMostThreads);
  Fiber& fiber = block->fibers[threadIdx.x = thread];
  if (fiber.has_ended || (fiber.has_started && !fiber.may_go_on())) return false;
  if (_setjmp(block->scheduler)) return true;
  if (std::exchange(fiber.has_started, true)) _longjmp(fiber.resume, 1);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, kStackBytes};
  makecontext(
      &context, [] { block->body(), self().has_ended = true, _longjmp(block->scheduler, 1); }, 0);
  return setcontext(&context);
}

// Returns false if the block deadlocks, or never ends.
inline bool run_block(int threads, Action body) {
  constexpr int kMeanStepsPerOrder = 300, kMostSteps = 4'000'000;
  const auto own = std::make_unique<Block>(Block{std::move(body), std::vector<Fiber>(threads)});
  block = own.get(), blockDim.x = threads;
  std::memset(shared_memory, 0xff, sizeof shared_memory);
  std::vector<int> order(threads / kLanes);
  std::iota(order.begin(), order.end(), 0);
  auto advances = [](int warp) {
    bool any = false;
    for (int lane = 0; lane < kLanes; ++lane) any |= step(warp * kLanes + lane);
    return any;
  };
  for (int steps = 0; steps < kMostSteps; ++steps) {
    if (steps == 0 || chance() % kMeanStepsPerOrder == 0)
      std::shuffle(order.begin(), order.end(), chance);
    if (std::none_of(order.begin(), order.end(), advances)) break;
  }
  return std::all_of(own->fibers.begin(), own->fibers.end(), [](Fiber& f) { return f.has_ended; });
}

}  // namespace emulator
