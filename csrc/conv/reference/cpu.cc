// The reference convolution on the CPU, which lets implementation="native" take any problem.
#include "conv/reference/element.h"
#include "device/cpu/parallel.h"
#include "device/cpu/scalars.h"

namespace jaxconv::conv {
namespace {

std::vector<Plan> plans(const Pass& pass, int64_t, int) {
  auto launch = [pass](const Tensors& tensors, Workspace, const Context& context) {
    cpu::with_dtype(pass.dtype, [&](auto tag) {
      const Reference<typename decltype(tag)::Type> reference(pass, tensors);
      cpu::parallel_for(context, reference.elements(),
                        [&](int64_t i) { reference.store(i, reference.sum(i)); });
    });
  };
  return {{"reference", launch}};
}

}  // namespace

extern const Engine kCpuReferenceEngine{
    .name = "reference", .plans = plans, .channels = Channels::kEither, .takes_wide_kernel = true};

}  // namespace jaxconv::conv
