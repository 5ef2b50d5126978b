// One pass of the general engine on the CPU. A kernel's gradient is made in one part.
#include "launch.h"
// and then
#include "kernel.h"

using namespace jaxconv::conv::implicit_gemm;

bool run(const Call* call) {
  constexpr Layout l = kLayout;
  Launch argument = call->launch<Launch>();
  argument.instances = 1, argument.runs = call->runs, argument.samples = call->samples;
  argument.sample_tiles = ceil_div(call->samples * l.maps(), l.source.sizes[kSamples]);
  const int sets = l.group_sets() * l.target.slices();
#ifdef GATHERS
  const int rows = argument.sample_tiles.value * l.tiles() * l.turns();
  PartialSums sums{rows, l.groups * l.target.group_channels, l.partial_floats, int(call->runs)};
  std::vector<char> weights(l.matrices_per_instance() * kMatrixBytes, -1);
  argument.weights = weights.data(), argument.partial_sums = sums.data.data();
  return launch(jaxconv_implicit_gemm_pack, l.matrices_per_instance(), kWarp, argument) &&
         launch(jaxconv_implicit_gemm_gather, call->runs * rows * sets, l.threads(), argument) &&
         sums.add_up(l.neighbours, call->totals);
#else
  std::memset(argument.kernel, 0, l.kernel_size() * sizeof(Weight));
  return launch(jaxconv_implicit_gemm_correlate, sets * l.source.slices() * l.pieces(), l.threads(),
                argument);
#endif
}
