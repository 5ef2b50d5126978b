// The channels-first depthwise engine on the CPU, which spares XLA two transposed copies.
#include "conv/depthwise/cpu/planar.h"

#include "device/cpu/parallel.h"

namespace jaxconv::conv {
namespace {

std::vector<Plan> plans(const Pass& pass, int64_t, int) {
  auto launch = [pass](const Tensors& tensors, Workspace, const Context& context) {
    const int64_t channels = pass.geometry.in_channels;
    const int64_t count = pass.writes == Writes::kKernel ? pass.instances : pass.batch;
    cpu::with_best_isa([&](auto isa) {
      cpu::parallel_for(context, count * channels, [&](int64_t i) {
        run_plane<decltype(isa)::value>(pass, tensors, i / channels, i % channels);
      });
    });
  };
  return {{"depthwise-planar", launch}};
}

std::string refusal(const Pass& pass) {
  return pass.geometry.axes[2].stride == 1 ? "" : "takes no stride along the last axis";
}

}  // namespace

extern const Engine kCpuPlanarEngine{.name = "depthwise-planar",
                                     .refusal = refusal,
                                     .workspace = [](const Pass&) { return WorkspaceSize{}; },
                                     .plans = plans,
                                     .planar = true};

}  // namespace jaxconv::conv
