// The direct convolution on the CPU, which lets implementation="native" take any problem.
#include "common/cpu/parallel.h"
#include "common/cpu/scalars.h"
#include "conv/direct/element.h"

namespace jaxconv::conv {
namespace {

std::vector<Plan> plans(const Pass& pass, int64_t, int) {
  auto launch = [pass](const Tensors& tensors, Workspace, const Context& context) {
    cpu::with_dtype(pass.dtype, [&](auto tag) {
      const Direct<typename decltype(tag)::Type> direct(pass, tensors);
      cpu::parallel_for(context, direct.elements(),
                        [&](int64_t i) { direct.store(i, direct.sum(i)); });
    });
  };
  return {{"direct", launch}};
}

}  // namespace

extern const Engine kCpuDirectEngine{"direct", [](const Pass&) { return std::string(); },
                                     [](const Pass&) { return WorkspaceSize{}; }, plans};

}  // namespace jaxconv::conv
