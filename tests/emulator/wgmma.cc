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

#include "kernel.h"

using namespace jaxconv;
using namespace jaxconv::conv::wgmma;

static bool launch(void (*kernel)(Launch), int64_t blocks, int threads, const Launch& argument) {
  for (gridDim.x = blocks, blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (!emulator::run_block(threads, [&] { kernel(argument); })) return false;
  }
  return true;
}

// Returns whether all blocks have ended. The bias is float32.
extern "C" [[gnu::visibility("default")]] bool run(void* source, void* target, void* kernel,
                                                   void* bias, void* residual, int blocks,
                                                   unsigned seed) {
  constexpr Layout l = kLayout;
  emulator::chance.seed(seed);
  const int64_t scales =
      l.row_scales() * sizeof(RowScales) + l.is_fp8 * 4 * l.instances * l.samples;
  std::vector<char> workspace(
      l.gathers() ? l.packed_bytes() + scales : l.split_jobs() * l.parts * l.job_vectors() * 16,
      -1);
  Launch argument{source, target, kernel, workspace.data()};
  argument.epilogue.bias = {bias, DType::kFloat32, bias != nullptr};
  argument.epilogue.residual = {residual, residual != nullptr};
  blocks = lesser(blocks, kItems);
#ifdef GATHERS
  argument.scales = reinterpret_cast<RowScales*>(workspace.data() + l.packed_bytes());
  return launch(jaxconv_wgmma_pack, l.packing_blocks(), kPackThreads, argument) &&
#ifdef FP8
         launch(jaxconv_wgmma_measure, l.measuring_blocks(), kMeasureThreads, argument) &&
#endif
         launch(jaxconv_wgmma_gather, blocks, l.threads(), argument);
#else
  return launch(jaxconv_wgmma_correlate, blocks, l.threads(), argument) &&
         launch(jaxconv_wgmma_add_parts, l.summing_blocks(), kSumThreads, argument);
#endif
}
