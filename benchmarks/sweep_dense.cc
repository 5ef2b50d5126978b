// Times the bare implicit-GEMM kernels' candidates, to check the estimates in
// dense/implicit_gemm/estimate.cc.
//
// Each line of input is: name dtype first|last batch gradient_instances in out groups, and then for
// each of three axes the input's extent, the kernel's, the stride, the dilation and both paddings.
// Each line of output is a pass, a candidate, its estimate and its time, the most promising first.
#include <iostream>

#include "conv/dense/implicit_gemm/cut.h"
#include "sweep.h"

namespace jaxconv::conv::implicit_gemm {
namespace {

constexpr int kCandidates = 9, kDistance = 4;

void report(Sweep& sweep, const std::string& name, const Pass& pass) {
  if (!window_fits(pass)) return;
  const Geometry& g = pass.geometry;
  const int64_t bytes = pass.batch * greater(g.input_size(), g.output_size()) * size_of(pass.dtype);
  const auto cuts = cuts_for(pass, cuda::current_device(), Sweep::kWorkspaceBytes,
                             sweep.rules_only ? 1 : kCandidates, kDistance);
  for (const Rated<Cut>& cut : cuts) jit::start_compiling(source_of(pass, cut.launch));
  for (const Rated<Cut>& cut : cuts) {
    const Plan plan = plan_of(pass, cut);
    auto launch = [&](int64_t at, Workspace workspace, Context context) {
      plan.run(sweep.tensors(pass.writes, at), workspace, context);
    };
    std::cout << name << " " << cut.name << " cycles=" << int64_t(cut.cycles)
              << " us=" << sweep.microseconds(bytes, 5, launch) << std::endl;
  }
}

}  // namespace
}  // namespace jaxconv::conv::implicit_gemm

int main(int argc, char**) {
  using namespace jaxconv;
  Sweep sweep(argc);
  conv::Pass pass{};
  conv::Geometry& g = pass.geometry;
  g.layout = conv::KernelLayout::kKio, pass.numerics.tf32 = true;
  std::string name, dtype, layout;
  int instances;
  while (std::cin >> name >> dtype >> layout >> pass.batch >> instances >> g.in_channels >>
         g.out_channels >> g.groups) {
    for (conv::Axis& a : g.axes) {
      std::cin >> a.input >> a.kernel >> a.stride >> a.dilation >> a.pad_low >> a.pad_high;
      a.output = a.windows();
    }
    pass.dtype = parse_dtype(dtype), g.planar = layout == "first", pass.instances = 1;
    pass.writes = conv::Writes::kOutput;
    conv::implicit_gemm::report(sweep, name + " output", pass);
    pass.writes = conv::Writes::kInput;
    conv::implicit_gemm::report(sweep, name + " input", pass);
    pass.writes = conv::Writes::kKernel, pass.instances = instances;
    conv::implicit_gemm::report(sweep, name + " kernel", pass);
  }
}
