// Times the bare implicit-GEMM kernels' candidates, to check the estimates in
// dense/gemm/candidates.cc.
//
// Each line of input is: name dtype batch gradient_instances in out groups, and then for each of
// three axes the input's extent, the kernel's, the stride and the dilation. Each line of output is
// a pass, a candidate, its estimate and its time, with the most promising candidates first.
#include <algorithm>
#include <iostream>
#include <map>

#include "conv/dense/gemm/correlate.h"
#include "conv/dense/gemm/gather.h"
#include "sweep.h"

namespace jaxconv::conv::gemm {
namespace {

constexpr int kCandidatesPerWarpTile = 24;
constexpr double kSlowestWorthTiming = 2.2;

template <class Launch>
void report(Sweep& sweep, const std::string& name, const Pass& pass,
            std::vector<Rated<Launch>> all) {
  std::stable_sort(all.begin(), all.end(), [](auto& a, auto& b) { return a.cycles < b.cycles; });
  const Geometry& g = pass.geometry;
  const int64_t bytes = pass.batch * greater(g.input_size(), g.output_size()) * size_of(pass.dtype);
  std::map<int, int> timed;
  for (const Rated<Launch>& one : all) {
    if (one.cycles > kSlowestWorthTiming * all[0].cycles) break;
    if (timed[one.launch.warp_tile]++ >= kCandidatesPerWarpTile) continue;
    auto launch = [&](int64_t at, Workspace workspace, Context context) {
      run(one.launch, sweep.tensors(pass.writes, at), workspace, context);
    };
    std::cout << name << " " << one.name << " cycles=" << int64_t(one.cycles)
              << " us=" << sweep.microseconds(bytes, 5, launch) << std::endl;
    if (sweep.rules_only) return;
  }
}

}  // namespace
}  // namespace jaxconv::conv::gemm

int main(int argc, char**) {
  using namespace jaxconv;
  using namespace conv::gemm;
  Sweep sweep(argc);
  const cuda::Device device = cuda::current_device();
  conv::Pass pass{};
  conv::Geometry& g = pass.geometry;
  g.layout = conv::KernelLayout::kKio;
  std::string name, dtype;
  int instances;
  while (std::cin >> name >> dtype >> pass.batch >> instances >> g.in_channels >> g.out_channels >>
         g.groups) {
    for (conv::Axis& a : g.axes) {
      std::cin >> a.input >> a.kernel >> a.stride >> a.dilation;
      a.output = ceil_div(a.input, a.stride);
      a.pad_low = greater(a.source(a.output - 1, a.kernel - 1) + a.pad_low + 1 - a.input, 0) / 2;
    }
    pass.dtype = parse_dtype(dtype), pass.instances = 1;
    if (size_of(pass.dtype) == 2) {
      pass.writes = conv::Writes::kOutput;
      report(sweep, name + " output", pass, gathers_for(pass, device));
      pass.writes = conv::Writes::kInput;
      report(sweep, name + " input", pass, gathers_for(pass, device));
    }
    pass.writes = conv::Writes::kKernel, pass.instances = instances;
    report(sweep, name + " kernel", pass,
           correlations_for(pass, device, Sweep::kWorkspaceBytes / 2));
  }
}
