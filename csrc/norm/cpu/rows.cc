#include "norm/cpu/rows.h"

#include <algorithm>
#include <utility>

#include "device/cpu/parallel.h"

namespace jaxconv::norm::rows {
namespace {

// A shorter row leaves a vector's lanes idle. A longer one drifts, since its sums are float32.
constexpr int64_t kLeastChannels = 8, kMostChannels = 16 << 10;
// The same bounds a stretch, which must still be long enough to make its sums' memory small.
constexpr int64_t kSamplesPerStretch = 128;

int64_t stretches_per_run(const Problem& p) {
  return ceil_div(p.samples_summed_together(), kSamplesPerStretch);
}

int64_t stretches(const Problem& p) {
  return p.batch / p.samples_summed_together() * stretches_per_run(p);
}

int64_t sum_bytes(const Problem& p) {
  return p.gradient_count() * stretches(p) * p.channels * sizeof(float);
}

}  // namespace

bool takes(const Problem& p) {
  return p.positions == 1 && p.dtype != DType::kFloat64 && p.group_channels() >= kLeastChannels &&
         p.group_channels() <= kMostChannels;
}

WorkspaceSize workspace_size(const Problem& p) { return {0, ceil_div(sum_bytes(p), p.batch)}; }

bool fits(const Problem& p, const Workspace& workspace) {
  return workspace.bytes() >= sum_bytes(p);
}

void run(const Problem& p, Workspace workspace, const Context& context) {
  const int64_t count = stretches(p), per_run = stretches_per_run(p);
  const int64_t together = p.samples_summed_together();
  float* next = reinterpret_cast<float*>(workspace.take(sum_bytes(p)));
  const Parameter gradients[] = {p.dscale, p.dbias, p.dinput_bias};
  float* tables[3] = {};  // each [stretch][channel]
  for (int i = 0; i < 3; ++i) {
    if (gradients[i]) tables[i] = std::exchange(next, next + count * p.channels);
  }
  cpu::with_best_isa([&](auto isa) {
    cpu::parallel_for(context, count, [&](int64_t task) {
      auto cleared = [&](float* table) {
        if (table) std::fill_n(table += task * p.channels, p.channels, 0);
        return table;
      };
      const int64_t start = task / per_run * together;
      const int64_t first = start + task % per_run * kSamplesPerStretch;
      run_stretch<decltype(isa)::value>(
          p, {first, lesser(first + kSamplesPerStretch, start + together), cleared(tables[0]),
              cleared(tables[1]), cleared(tables[2])});
    });
  });
  for (int i = 0; i < 3; ++i) {
    if (const Parameter& gradient = gradients[i]) {
      cpu::add_partial_sums(tables[i], count / gradient.instances, DType::kFloat32, gradient,
                            context);
    }
  }
}

}  // namespace jaxconv::norm::rows
