// Times the bare norm kernels under many tilings, to set the rules in norm/cuda.
//
// Each line of input is: name dtype first|last batch positions channels groups activation.
// Each line of output is a tiling and its time; "rules" marks the one that the rules choose.
#include <iostream>

#include "norm/cuda/batch/launch.h"
#include "norm/cuda/cooperative/launch.h"
#include "norm/cuda/registers/launch.h"
#include "sweep.h"

namespace jaxconv::norm {
namespace {

template <class Run>
float microseconds(Sweep& sweep, Problem& p, Run&& run) {
  const int64_t bytes = p.batch * p.positions * p.channels * size_of(p.dtype);
  return sweep.microseconds(bytes, 6, [&](int64_t at, Workspace workspace, Context context) {
    p.x = sweep.x + at, p.dy = sweep.dy + at, p.y = sweep.out + at, p.dx.data = p.y;
    run(workspace, context);
  });
}

void report(Sweep& sweep, const std::string& name, Problem p, const Overrides& o) {
  const auto t = choose_tiling(p, cuda::current_device(), Sweep::kWorkspaceBytes, o);
  if (!t) return;
  const float time =
      microseconds(sweep, p, [&](auto&&... rest) { run_cooperative(p, *t, rest...); });
  std::cout << name << (p.backward ? " backward" : " forward")
            << (o.slab_groups ? " forced" : " rules") << " blocks=" << o.blocks_per_multiprocessor
            << " slab_groups=" << t->slab_groups << " subgrids=" << t->subgrids
            << " subgrid=" << t->subgrid_size() << " slots=" << t->slots << " chunks=" << t->chunks
            << " workspace=" << workspace_bytes(p, *t) << " us=" << time << std::endl;
}

void report(Sweep& sweep, const std::string& name, Problem p, const registers::Overrides& o) {
  const auto config =
      registers::choose_config(p, cuda::current_device(), Sweep::kWorkspaceBytes, o);
  if (!config) return;
  const float time =
      microseconds(sweep, p, [&](auto&&... rest) { registers::run(p, *config, rest...); });
  std::cout << name << (p.backward ? " backward" : " forward") << " subblocks values=" << o.values
            << " waves=" << o.waves << " lanes=" << config->shape.position_lanes << "x"
            << config->shape.channel_lanes << " parts=" << config->parts << " us=" << time
            << std::endl;
}

void report(Sweep& sweep, const std::string& name, Problem p, int slabs) {
  const auto c = batch::choose_config(p, cuda::current_device(), Sweep::kWorkspaceBytes, slabs);
  if (!c) return;
  const float time = microseconds(sweep, p, [&](auto&&... rest) { batch::run(p, *c, rest...); });
  std::cout << name << (p.backward ? " backward" : " forward") << " columns"
            << (slabs ? " forced" : " rules") << " slabs=" << c->layout.slabs
            << " parts=" << c->layout.parts << " us=" << time << std::endl;
}

void report_all(Sweep& sweep, const std::string& name, Problem p) {
  auto parameter = [&](int index) {
    return Parameter{sweep.small + (index << 20), DType::kFloat32, 1, p.batch, p.channels};
  };
  p.epilogue.scale = parameter(0), p.epilogue.bias = parameter(1),
  p.statistics = {parameter(4).data, 2};
  if (p.backward) p.dscale = parameter(2), p.dbias = parameter(3), p.dx.exists = true;
  report(sweep, name, p, Overrides{});
  report(sweep, name, p, registers::Overrides{});
  report(sweep, name, p, 0);
  if (sweep.rules_only) return;
  for (int slabs = 1; slabs <= 32; ++slabs) report(sweep, name, p, slabs);
  for (int values : {8, 16, 32}) {
    for (int waves : {2, 4, 16}) report(sweep, name, p, registers::Overrides{values, waves});
  }
  for (int groups = 1; groups <= p.groups; ++groups) {
    const int64_t channels = groups * p.group_channels();
    const bool sensible = p.channels_last ? channels * size_of(p.dtype) >= 32 : groups <= 2;
    if (p.groups % groups || !sensible || (groups > 1 && channels > kThreads)) continue;
    for (int blocks = 1; blocks * kThreads <= kResidentThreads; ++blocks) {
      for (int quarters : {3, 4, 6}) report(sweep, name, p, Overrides{blocks, groups, quarters});
    }
  }
}

}  // namespace
}  // namespace jaxconv::norm

int main(int argc, char**) {
  using namespace jaxconv;
  Sweep sweep(argc);
  norm::Problem p{};
  std::string name, dtype, layout, activation;
  while (std::cin >> name >> dtype >> layout >> p.batch >> p.positions >> p.channels >> p.groups >>
         activation) {
    p.dtype = p.result_dtype = parse_dtype(dtype);
    p.channels_last = layout == "last";
    p.epilogue.program.name = parse_activation(activation);
    p.epsilon = 1e-5;
    for (bool backward : {false, true}) {
      p.backward = backward;
      norm::report_all(sweep, name, p);
    }
  }
}
