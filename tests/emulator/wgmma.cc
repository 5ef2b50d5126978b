// One pass of the wgmma engine on the CPU. tests/helpers/emulated.py compiles it for a kernel.
#include "launch.h"
// and then
#include "kernel.h"

using namespace jaxconv::conv::wgmma;

bool run(const Call* call) {
  constexpr Layout l = kLayout;
  const int64_t before_scales = l.packed_bytes() + l.shared_sums_bytes();
  std::vector<char> workspace(l.gathers() ? before_scales + l.scales_bytes()
                                          : l.split_jobs() * l.parts * l.job_vectors() * 16,
                              -1);
  PartialSums sums{l.tiles * l.phases, kGroups * kTargetChannels, l.partial_floats, kRuns};
  Launch argument = call->launch<Launch>();
  argument.workspace = workspace.data(), argument.partial_sums = sums.data.data();
  const int blocks = l.sharing_warps() ? kItems : lesser(call->blocks, kItems);
#ifdef GATHERS
  argument.scales = reinterpret_cast<RowScales*>(workspace.data() + before_scales);
  return (l.stretches == 1 ||
          launch(jaxconv_wgmma_survey, l.packing_blocks(), kPackThreads, argument)) &&
         launch(jaxconv_wgmma_pack, l.packing_blocks(), kPackThreads, argument) &&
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
