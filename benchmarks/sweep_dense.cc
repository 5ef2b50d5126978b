// Times the candidates of both implicit-GEMM engines, to check the estimate.cc of each.
//
// Each line of input is: name dtype first|last batch gradient_instances in out groups, and then for
// each of three axes the input's extent, the kernel's, the stride, the dilation and both paddings.
// Each line of output is a pass, a candidate, its estimate and its time, the most promising first.
#include <iostream>

#include "conv/dense/implicit_gemm/cut.h"
#include "conv/dense/wgmma/cut.h"
#include "sweep.h"

namespace jaxconv::conv {

extern const Engine kWgmmaEngine;

namespace {

constexpr int kCandidates = 9, kDistance = 4;

template <class Cut>
void time_cuts(Sweep& sweep, const std::string& name, const Pass& pass,
               const std::vector<Rated<Cut>>& cuts) {
  const Geometry& g = pass.geometry;
  const int64_t bytes = pass.batch * greater(g.input_size(), g.output_size()) * size_of(pass.dtype);
  for (const Rated<Cut>& rated : cuts) jit::start_compiling(source_of(pass, rated.cut));
  for (const Rated<Cut>& rated : cuts) {
    const Plan plan = plan_of(pass, rated);
    auto launch = [&](int64_t at, Workspace workspace, Context context) {
      plan.run(sweep.tensors(pass.writes, at), workspace, context);
    };
    std::cout << name << " " << rated.name << " cycles=" << int64_t(rated.cycles)
              << " us=" << sweep.microseconds(bytes, 5, launch) << std::endl;
  }
}

void report(Sweep& sweep, const std::string& name, const Pass& pass) {
  const cuda::Device device = cuda::current_device();
  const int count = sweep.rules_only ? 1 : kCandidates;
  if (kWgmmaEngine.reads(pass) && kWgmmaEngine.refusal(pass).empty())
    time_cuts(sweep, name, pass, wgmma::cuts_for(pass, device, Sweep::kWorkspaceBytes, count));
  if (implicit_gemm::window_fits(pass))
    time_cuts(sweep, name, pass,
              implicit_gemm::cuts_for(pass, device, Sweep::kWorkspaceBytes, count, kDistance));
}

}  // namespace
}  // namespace jaxconv::conv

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
    conv::report(sweep, name + " output", pass);
    pass.writes = conv::Writes::kInput;
    conv::report(sweep, name + " input", pass);
    pass.writes = conv::Writes::kKernel, pass.instances = instances;
    conv::report(sweep, name + " kernel", pass);
  }
}
