// kernel.cuh for one call's stages.
#include "conv/cuda/epilogue/kernel.cuh"
#include "device/cuda/activator.cuh"

namespace jaxconv::conv::strips {

constexpr Shape kShape{JAXCONV_CONSTANTS};
using T = cuda::Element<kShape.dtype>;

extern "C" __global__ void __launch_bounds__(kThreads, cuda::kHasSteps ? 2 : kBlocks)
    jaxconv_conv_epilogue(const __grid_constant__ Launch launch) {
  Column<T, kShape.vector, cuda::CompiledActivator<T>> column(launch, kShape.stages,
                                                              cuda::kCoefficients);
  kShape.is_backward ? column.backward() : column.forward();
}

}  // namespace jaxconv::conv::strips
