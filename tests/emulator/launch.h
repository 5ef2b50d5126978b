// What the emulated passes of both engines share. It comes before the kernel's source.
#pragma once

#include "intrinsics.h"

// As NVRTC gets it.
struct Field {
  int value;

  template <class T, class = decltype(static_cast<T>(0))>
  constexpr operator T() const {
    return T(value);
  }
};

#include "conv/neighbours.h"
#include "device/moments.h"

using namespace jaxconv;

// As tests/helpers/emulated.py has it. The bias is float32. With a prologue, the pass that writes
// dx has `dskip` as its residual. Each run has its own `table` and `totals`.
struct Call {
  void *source, *target, *kernel, *bias, *residual, *table, *x, *activated, *kernel_scale;
  float* totals;
  int64_t table_size, runs, samples, blocks, seed;

  template <class Launch>
  Launch launch() const {
    emulator::chance.seed(seed);
    Launch l{{source, target, kernel}};
    l.epilogue.bias = {bias, DType::kFloat32, bias != nullptr};
    l.epilogue.residual = {residual, residual != nullptr};
    l.neighbours.prologue.table = {table, DType::kFloat32, runs, samples, table_size};
    l.neighbours.prologue.root = {1e-3, INFINITY};  // as tests/helpers/neighbours.py has it
    l.neighbours.kernel_norm = {
        true, {1e-3, INFINITY}, {kernel_scale, DType::kFloat32, kernel_scale != nullptr}};
    l.neighbours.x = {x}, l.neighbours.activated = {activated}, l.neighbours.dskip = {residual};
    return l;
  }
};

// Returns whether all blocks have ended.
extern "C" [[gnu::visibility("default")]] bool run(const Call* call);

// Whether the last kernel of that has let another start.
extern "C" [[gnu::visibility("default")]] bool ended_early() { return emulator::lets_next_start; }

template <class Launch>
bool launch(void (*kernel)(Launch), int64_t blocks, int threads, const Launch& argument) {
  if (blocks) emulator::lets_next_start = false;
  for (gridDim.x = blocks, blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (!emulator::run_block(threads, [&] { kernel(argument); })) return false;
  }
  return true;
}

// The neighbours' rows of sums, so many for each run.
struct PartialSums {
  int rows, channels, floats, runs;
  std::vector<float> data = std::vector<float>(runs * rows * channels * floats, NAN);

  // What the GPU's last kernel would write: each run's moments, or its sums.
  bool add_up(int neighbours, float* totals) const {
    const int width = floats * channels;
    for (int run = 0; run < runs; ++run) {
      const float* first = data.data() + run * rows * width;
      if (!(neighbours & conv::Neighbours::kMoments)) {
        for (int i = 0; i < rows * width; ++i) totals[run * width + i % width] += first[i];
        continue;
      }
      for (int channel = 0; channel < channels; ++channel) {
        const auto* parts = reinterpret_cast<const PartialMoments*>(first) + channel;
        MomentSums sums;
        for (int row = 0; row < rows; ++row)
          sums += MomentSums::of(parts[row * channels], parts->centre);
        sums.store(parts->centre, totals + 3 * (run * channels + channel));
      }
    }
    return true;
  }
};
