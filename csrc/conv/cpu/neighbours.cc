// The plain kernels of reference/neighbours.h. A task is a part.
#include "conv/reference/neighbours.h"

#include "conv/cpu/epilogue.h"
#include "device/cpu/parallel.h"
#include "device/cpu/scalars.h"

namespace jaxconv::conv {
namespace {

void finish_moments(const Apart& apart, const Context& context) {
  const Parameter& moments = apart.neighbours.moments;
  const int64_t rows = apart.parts() / moments.instances, channels = apart.channels;
  cpu::parallel_for(context, moments.instances * channels, [&](int64_t index) {
    const PartialMoments* first = static_cast<const PartialMoments*>(apart.partial) +
                                  index / channels * rows * channels + index % channels;
    MomentSums sums;
    for (int64_t row = 0; row < rows; ++row)
      sums += MomentSums::of(first[row * channels], first->centre);
    sums.store(first->centre, static_cast<float*>(moments.data) + 3 * index);
  });
}

}  // namespace

void run_apart_on_cpu(const Apart& apart, const Context& context) {
  cpu::with_dtype(apart.dtype, [&](auto tag) {
    cpu::parallel_for(context, apart.parts(), [&](int64_t part) {
      for (int64_t channel = 0; channel < apart.channels; ++channel)
        apart.run<typename decltype(tag)::Type>(part * apart.channels + channel);
    });
  });
  if (apart.job == Apart::kMeasure) return finish_moments(apart, context);
  if (const Parameter& sums = apart.neighbours.sums)
    cpu::add_partial_sums(apart.partial, apart.parts() / sums.instances, DType::kFloat32, sums,
                          context);
}

}  // namespace jaxconv::conv
