// Times the bare depthwise kernel under many tilings, to set the rules in conv/depthwise/tiling.cc.
//
// Each line of input is: name dtype batch channels activation, and then for each of three axes the
// input's extent, the kernel's and the stride. Output is as in sweep_group_norm.cc.
#include <iostream>
#include <set>

#include "conv/depthwise/kernel.h"
#include "sweep.h"

namespace jaxconv::conv::depthwise {
namespace {

void report_all(Sweep& sweep, const std::string& name, Task task) {
  std::set<Shape> seen;
  auto report = [&](const Overrides& o) {
    const auto t = choose_tiling(task, cuda::current_device(), Sweep::kWorkspaceBytes, o);
    if (!t || !seen.insert({t->warps, t->parts, t->walks[0].tile, t->tile_rows.value,
                            t->tile_strips.value})
                   .second)
      return;
    const int64_t bytes = task.batch * task.geometry.input_size() * size_of(task.dtype);
    const float time =
        sweep.microseconds(bytes, 3, [&](int64_t at, Workspace workspace, Context context) {
          task.source = sweep.dy + at, task.partner = sweep.x + at, task.result = sweep.out + at;
          run_tiled(task, *t, workspace, context);
        });
    std::cout << name << (o.blocks_per_multiprocessor ? " forced" : " rules")
              << " blocks=" << o.blocks_per_multiprocessor << " warps=" << t->warps
              << " tile=" << t->walks[0].tile << "x" << t->walks[1].tile << "x" << t->walks[2].tile
              << " slab=" << kSlabLanes * t->lane_channels << " grid=" << t->blocks()
              << " shared=" << t->shared_bytes / 1024 << " us=" << time << std::endl;
  };
  report({});
  const bool is_1d = task.geometry.axes[1].input == 1;
  for (int blocks : {1, 2, 3, 4}) {
    report({blocks});
    for (int rows : {4, 8, 14, 28}) {
      for (int strips : {1, 2, 4}) report({blocks, rows, is_1d ? rows * strips : strips});
    }
  }
}

}  // namespace
}  // namespace jaxconv::conv::depthwise

int main() {
  using namespace jaxconv;
  Sweep sweep;
  conv::depthwise::Task task{};
  conv::Geometry& g = task.geometry;
  std::string name, dtype, activation;
  while (std::cin >> name >> dtype >> task.batch >> g.groups >> activation) {
    g.in_channels = g.out_channels = g.groups;
    g.layout = conv::KernelLayout::kKio;
    for (conv::Axis& a : g.axes) {
      std::cin >> a.input >> a.kernel >> a.stride;
      a.output = ceil_div(a.input, a.stride);
      a.pad_low = greater((a.output - 1) * a.stride + a.kernel - a.input, 0) / 2;
    }
    task.dtype = parse_dtype(dtype);
    task.activation = parse_activation(activation);
    task.kernel = {sweep.small, task.dtype, 1, task.batch, g.kernel_size()};
    for (const std::string pass : {"forward", "backward", "kernel"}) {
      task.toward_output = pass == "forward";
      task.gathers = pass != "kernel";
      task.gated = !task.toward_output && task.activation != Activation::kNone;
      task.kernel_gradient = task.toward_output ? Parameter{} : task.kernel;
      task.kernel_gradient.data = sweep.small + (16 << 20);
      conv::depthwise::report_all(sweep, name + " " + pass, task);
    }
  }
}
