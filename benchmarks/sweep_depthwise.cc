// Times the bare depthwise kernels under many layouts, to set the rules in streamed/schedule.cc.
// Every stencil that fits is timed, so try a new one by adding it to
// streamed/stencils.cc. NVRTC must be on the library path.
//
// Each line of input is: name dtype batch channels activation, and then for each of three axes the
// input's extent, the kernel's and the stride. Output is as in sweep_group_norm.cc.
#include <iostream>
#include <set>

#include "conv/depthwise/streamed/kernel.h"
#include "sweep.h"

namespace jaxconv::conv::depthwise {
namespace {

float microseconds(Sweep& sweep, Task task, const streamed::Schedule& schedule) {
  auto launch = [&](int64_t at, Workspace workspace, Context context) {
    task.source = sweep.dy + at, task.partner = sweep.x + at, task.result = sweep.out + at;
    run(task, schedule, workspace, context);
  };
  return sweep.microseconds(task.input_bytes(), 3, launch);
}

void report_streamed(Sweep& sweep, const std::string& name, const Task& task) {
  std::set<Shape> seen;
  auto report = [&](const streamed::Stencil& stencil, const streamed::Overrides& o) {
    const auto s =
        choose_schedule(task, stencil, cuda::current_device(), Sweep::kWorkspaceBytes, o);
    if (!s) return;
    const Shape key{int(stencil.job),   stencil.strip,  stencil.blocks,
                    stencil.slab_words, s->lanes.value, s->parts};
    if (!seen.insert(key).second) return;
    std::cout << name << (seen.size() > 1 ? " forced" : " rules") << " job=" << int(stencil.job)
              << " strip=" << stencil.strip << " blocks=" << stencil.blocks
              << " slab=" << stencil.slab_words << " lanes=" << s->lanes.value
              << " steps=" << s->part_steps << " grid=" << s->blocks()
              << " us=" << microseconds(sweep, task, *s) << std::endl;
  };
  for (const streamed::Stencil& stencil : streamed::stencils_for(task)) {
    report(stencil, {});
    if (sweep.rules_only) return;
    for (int lanes : {16, 32, 128}) {
      for (int waves : {1, 2, 6}) report(stencil, {lanes, waves});
    }
  }
}

}  // namespace
}  // namespace jaxconv::conv::depthwise

int main(int argc, char**) {
  using namespace jaxconv;
  Sweep sweep(argc);
  conv::depthwise::Task task{};
  conv::Geometry& g = task.geometry;
  std::string name, dtype, activation;
  while (std::cin >> name >> dtype >> task.batch >> g.groups >> activation) {
    g.in_channels = g.out_channels = g.groups;
    g.layout = conv::KernelLayout::kKio;
    for (conv::Axis& a : g.axes) {
      std::cin >> a.input >> a.kernel >> a.stride;
      a.output = ceil_div(a.input, a.stride);
      const int64_t padding = greater((a.output - 1) * a.stride + a.kernel - a.input, 0);
      a.pad_low = padding / 2, a.pad_high = padding - a.pad_low;
    }
    task.dtype = parse_dtype(dtype);
    task.epilogue.program.name = parse_activation(activation);
    task.kernel = {sweep.small, task.dtype, 1, task.batch, g.kernel_size()};
    for (const std::string pass : {"forward", "backward", "kernel"}) {
      task.toward_output = pass == "forward";
      task.gathers = pass != "kernel";
      task.gated = !task.toward_output && task.epilogue.activates();
      task.kernel_gradient = task.toward_output ? Parameter{} : task.kernel;
      task.kernel_gradient.data = task.toward_output ? nullptr : sweep.small + (16 << 20);
      conv::depthwise::report_streamed(sweep, name + " " + pass, task);
    }
  }
}
