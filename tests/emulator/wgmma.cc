// One pass of the wgmma engine on the CPU. tests/helpers/emulated.py compiles it for a kernel.
#include "launch.h"
// and then
#include "kernel.h"

using namespace jaxconv::conv::wgmma;

bool run(const Call* call) {
  constexpr Layout l = kLayout;
  const int64_t scales =
      l.row_scales() * sizeof(RowScales) + l.kept_lines() * 16 + l.is_fp8 * 4 * l.batch();
  std::vector<char> workspace(
      l.gathers() ? l.packed_bytes() + scales : l.split_jobs() * l.parts * l.job_vectors() * 16,
      -1);
  PartialSums sums{l.tiles * l.phases, kGroups * kTargetChannels, l.partial_floats, kRuns};
  Launch argument = call->launch<Launch>();
  argument.workspace = workspace.data(), argument.partial_sums = sums.data.data();
  const int blocks = lesser(call->blocks, kItems);
#ifdef GATHERS
  argument.scales = reinterpret_cast<RowScales*>(workspace.data() + l.packed_bytes());
  return launch(jaxconv_wgmma_pack, l.packing_blocks(), kPackThreads, argument) &&
#ifdef FP8
         launch(jaxconv_wgmma_measure, l.measuring_blocks(), kMeasureThreads, argument) &&
#endif
         launch(jaxconv_wgmma_gather, blocks, l.threads(), argument) &&
         sums.add_up(kNeighbours, call->totals);
#else
  return launch(jaxconv_wgmma_correlate, blocks, l.threads(), argument) &&
         launch(jaxconv_wgmma_add_parts, l.summing_blocks(), kSumThreads, argument);
#endif
}
