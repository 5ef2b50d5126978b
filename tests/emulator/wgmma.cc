// One pass of the wgmma engine on the CPU. tests/helpers/emulated.py compiles it for a kernel.
#include "intrinsics.h"

// As NVRTC gets it.
struct Field {
  int value;

  template <class T, class = decltype(static_cast<T>(0))>
  constexpr operator T() const {
    return T(value);
  }
};

#include "device/moments.h"
#include "kernel.h"

using namespace jaxconv;
using namespace jaxconv::conv::wgmma;

static bool launch(void (*kernel)(Launch), int64_t blocks, int threads, const Launch& argument) {
  for (gridDim.x = blocks, blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (!emulator::run_block(threads, [&] { kernel(argument); })) return false;
  }
  return true;
}

// What the GPU's last kernel would write: each run's moments, or its sums.
static void add_up(const std::vector<float4>& partial, float* totals) {
  constexpr int kRows = kLayout.tiles * kLayout.phases, kChannels = kGroups * kTargetChannels,
                kWidth = kLayout.partial_floats * kChannels;
  for (int run = 0; run < kRuns; ++run) {
    const float* first = &partial[0].x + run * kRows * kWidth;
    if (!(kNeighbours & conv::Neighbours::kMoments)) {
      for (int i = 0; i < kRows * kWidth; ++i) totals[run * kWidth + i % kWidth] += first[i];
      continue;
    }
    for (int channel = 0; channel < kChannels; ++channel) {
      const auto* parts = reinterpret_cast<const PartialMoments*>(first) + channel;
      MomentSums sums;
      for (int row = 0; row < kRows; ++row)
        sums += MomentSums::of(parts[row * kChannels], parts->centre);
      sums.store(parts->centre, totals + 3 * (run * kChannels + channel));
    }
  }
}

// Returns whether all blocks have ended. The bias is float32. With a prologue, the pass that writes
// dx has `dskip` as its residual. Each run has its own `table` and `totals`.
extern "C" [[gnu::visibility("default")]] bool run(void* source, void* target, void* kernel,
                                                   void* bias, void* residual, void* table, void* x,
                                                   void* activated, float* totals, int table_size,
                                                   int blocks, unsigned seed) {
  constexpr Layout l = kLayout;
  emulator::chance.seed(seed);
  const int64_t scales = l.row_scales() * sizeof(RowScales) + l.is_fp8 * 4 * l.batch();
  std::vector<char> workspace(
      l.gathers() ? l.packed_bytes() + scales : l.split_jobs() * l.parts * l.job_vectors() * 16,
      -1);
  Launch argument{source, target, kernel, workspace.data()};
  argument.epilogue.bias = {bias, DType::kFloat32, bias != nullptr};
  argument.epilogue.residual = {residual, residual != nullptr};
  argument.neighbours.prologue.table = {table, DType::kFloat32, l.runs, l.samples, table_size};
  argument.neighbours.x = {x}, argument.neighbours.activated = {activated},
  argument.neighbours.dskip = {residual};
  std::vector<float4> partial(l.partial_rows() * kGroups * kTargetChannels * 2,
                              {NAN, NAN, NAN, NAN});
  argument.partial_sums = partial.data();
  blocks = lesser(blocks, kItems);
#ifdef GATHERS
  argument.scales = reinterpret_cast<RowScales*>(workspace.data() + l.packed_bytes());
  return launch(jaxconv_wgmma_pack, l.packing_blocks(), kPackThreads, argument) &&
#ifdef FP8
         launch(jaxconv_wgmma_measure, l.measuring_blocks(), kMeasureThreads, argument) &&
#endif
         launch(jaxconv_wgmma_gather, blocks, l.threads(), argument) &&
         (add_up(partial, totals), true);
#else
  return launch(jaxconv_wgmma_correlate, blocks, l.threads(), argument) &&
         launch(jaxconv_wgmma_add_parts, l.summing_blocks(), kSumThreads, argument);
#endif
}
