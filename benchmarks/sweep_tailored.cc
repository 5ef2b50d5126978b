// Times the bare tailored kernels' candidates, to check the estimates in
// dense/tailored/estimate.cc.
//
// Each line of input is: name dtype first|last batch gradient_instances in out groups, and then for
// each of three axes the input's extent, the kernel's, the stride, the dilation and both paddings.
// Each line of output is a pass, a candidate, its estimate and its time, the most promising first.
#include <iostream>

#include "conv/dense/tailored/cut.h"
#include "sweep.h"

namespace jaxconv::conv::tailored {
namespace {

void report(Sweep* sweep, const std::string& name, const Pass& pass) {
  const Geometry& g = pass.geometry;
  const int64_t bytes = pass.batch * greater(g.input_size(), g.output_size()) * size_of(pass.dtype);
  if (!window_fits(pass)) return;
  for (const auto& cut : cuts_for(pass, cuda::kNominalDevice, 32 << 20, atoi(getenv("N")),
                                  atoi(getenv("DISTANCE")))) {
    if (!sweep) {
      jit::compile(source_of(cut.launch), 90);
      continue;
    }
    Plan plan = plan_of(pass, cut);
    auto launch = [&](int64_t at, Workspace workspace, Context context) {
      Tensors tensors{sweep->x + at, sweep->small, sweep->dy + at};
      if (pass.writes == Writes::kOutput) tensors.output = sweep->out + at;
      if (pass.writes == Writes::kInput) tensors.input = sweep->out + at;
      if (pass.writes == Writes::kKernel) tensors.kernel = sweep->out;
      plan.run(tensors, workspace, context);
    };
    std::cout << name << "|" << cut.name << "|" << cut.cycles << "|"
              << sweep->microseconds(bytes, getenv("ONCE") ? 1 : 5, launch) << "|";
    for (int x : source_of(cut.launch).constants) std::cout << x << " ";
    const Cut& c = cut.launch;
    std::cout << "|" << c.sample_tiles << " " << c.parts << " " << c.blocks << " "
              << c.workspace_bytes << std::endl;
  }
}

}  // namespace
}  // namespace jaxconv::conv::tailored

int main(int argc, char**) {
  using namespace jaxconv;
  jit::configure({getenv("NVRTC")}, getenv("JAXCONV_CACHE_DIR"));
  Sweep* sweep = argc > 1 ? nullptr : new Sweep(argc);
  conv::Pass pass{};
  conv::Geometry& g = pass.geometry;
  g.layout = conv::KernelLayout::kKio, pass.numerics.tf32 = true;
  std::string name, dtype, layout;
  int writes;
  while (std::cin >> name >> writes >> dtype >> layout >> pass.batch >> pass.instances >>
         g.in_channels >> g.out_channels >> g.groups) {
    for (conv::Axis& a : g.axes) {
      std::cin >> a.input >> a.kernel >> a.stride >> a.dilation >> a.pad_low >> a.pad_high;
      a.output = a.windows();
    }
    pass.dtype = parse_dtype(dtype), g.planar = layout == "first",
    pass.writes = conv::Writes(writes);
    conv::tailored::report(sweep, concat(name, " ", writes), pass);
  }
}
