// Prepares what the gather kernel's inner loop reads, so that the loop knows nothing of geometry.
// A thread writes one pair of weights. The data is small, so latency bounds it.
#include "conv/dense/gemm/gather.h"
#include "device/cuda/sm90_ptx.cuh"

namespace jaxconv::conv::gemm {
namespace {

constexpr int kPackThreads = 256;

// Returns n % divisor, and leaves n / divisor.
__device__ __forceinline__ int take(unsigned& n, unsigned divisor) {
  const int rest = n % divisor;
  n /= divisor;
  return rest;
}

struct Unit {
  int tap, channel, offset;

  __device__ __forceinline__ Unit(const Gather& g, const Phase& phase, unsigned unit) {
    const Box& box = g.tiling.source;
    channel = take(unit, g.tiling.bands.slice / kUnit) * kUnit;
    tap = 0, offset = box.chunk_offset(channel / kUnit);
    for (int i = kMaxRank - 1, taps = 1; i >= 0; taps *= g.kernel_extent[i--]) {
      const Phase::Taps& t = phase.taps[i];
      const int j = take(unit, t.count);
      tap += (t.first + j * t.step) * taps;
      offset += (t.place + j * t.place_step) * box.pitch(1 + i);
    }
  }
};

// What pads a band, a slice or a merged group is zero.
__global__ void __launch_bounds__(kPackThreads) pack_weights(const __grid_constant__ Gather g) {
  const Tiling& t = g.tiling;
  cuda::let_next_kernel_start();
  const unsigned thread = blockIdx.x * kPackThreads + threadIdx.x;
  if (unsigned rest = thread; thread < g.unit_offset_count()) {
    const int unit = take(rest, 2 * g.most_steps);
    const Phase& phase = g.phases[rest];
    g.unit_offsets[thread] = phase.units ? Unit(g, phase, lesser(unit, phase.units - 1)).offset : 0;
  }
  if (thread >= g.weight_count()) return;

  unsigned rest = thread;
  // A matrix is [8 channels][4 pairs][2 units] for a warp, and [2][8][4] for a group of warps.
  int half = g.by_warp_groups ? 0 : take(rest, 2);
  const int pair = take(rest, 4), channel = take(rest, kUnit);
  if (g.by_warp_groups) half = take(rest, 2);
  const int column = take(rest, t.bands.width / kUnit) * kUnit + channel;
  const int unit_index = 2 * take(rest, g.most_steps) + half;
  const int slice = take(rest, t.bands.slices.value);
  const Phase& phase = g.phases[take(rest, g.phase_count)];
  const int band = take(rest, t.bands.per_slab), slab = take(rest, t.bands.slabs.value);

  const Span targets = t.target_channels(slab);
  const int target = targets.first + band * t.bands.target_step + column;
  uint32_t bits = 0;
  if (unit_index < phase.units && target < targets.end) {
    const Unit unit(g, phase, unit_index);
    const int taps = g.kernel_extent[0] * g.kernel_extent[1] * g.kernel_extent[2];
    const int group = target / t.group_targets;
    const uint16_t* kernel =
        static_cast<const uint16_t*>(g.kernel) + rest * t.target.channels * taps * t.group_sources;
    for (int i = 0; i < 2; ++i) {
      const int source = t.source_channels(slab, slice).first + band * t.bands.source_step +
                         unit.channel + 2 * pair + i;
      const unsigned in_group = source - group * t.group_sources;
      if (in_group >= t.group_sources) continue;
      const int at = g.transposed ? t.kernel_index(source, unit.tap, target % t.group_targets)
                                  : t.kernel_index(target, unit.tap, in_group);
      bits |= uint32_t(kernel[at]) << 16 * i;
    }
  }
  g.weights[thread] = bits;
}

}  // namespace

void pack(const Gather& g, const Context& context) {
  cuda::launch(pack_weights, {ceil_div(g.weight_count(), kPackThreads), kPackThreads}, context, g);
}

}  // namespace jaxconv::conv::gemm
