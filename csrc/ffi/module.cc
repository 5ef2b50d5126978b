// The Python module `jaxconv._native`; `_native.pyi` documents it. The only nanobind file.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "conv/costs.h"
#include "conv/dense/cudnn/graph.h"
#include "conv/form.h"
#include "conv/fp8.h"
#include "conv/plan_cache.h"
#include "conv/planner.h"
#include "device/cpu/isa.h"
#include "device/cuda/services.h"
#include "ffi/handlers.h"
#include "runtime/disk_cache.h"
#include "runtime/jit/nvrtc.h"
#include "testing/hooks.h"

namespace jaxconv {
namespace {

namespace nb = nanobind;

using BufferTypes = std::vector<std::tuple<std::string, std::string, Shape>>;
using Attributes = std::map<std::string, Attribute>;
using SourceFields = std::tuple<std::string, std::vector<int>, std::vector<int>, std::string>;

jit::Source source_of(const SourceFields& fields) {
  const auto& [header, constants, program, definitions] = fields;
  return {header, constants, program, definitions};
}

nb::dict handlers() {
  nb::dict all;
  for (const Handlers& one : all_handlers()) {
    nb::dict cuda, cpu, platforms;
    cuda["instantiate"] = nb::capsule(one.instantiate);
    cuda["initialize"] = nb::capsule(one.cuda_initialize);
    cuda["execute"] = nb::capsule(one.cuda_execute);
    cpu["instantiate"] = nb::capsule(one.instantiate);
    cpu["execute"] = nb::capsule(one.cpu_execute);
    platforms["CUDA"] = cuda;
    platforms["cpu"] = cpu;
    all[one.name.c_str()] = platforms;
  }
  return all;
}

nb::tuple handler_state() {
  const StateType type = state_type();
  nb::dict capsules;
  capsules["type_id"] = nb::capsule(type.id);
  capsules["type_info"] = nb::capsule(type.info);
  return nb::make_tuple(type.name, capsules);
}

Destination destination_of(const std::string& platform, bool in_model) {
  return {platform == "cuda" ? Platform::kCuda : Platform::kCpu, in_model};
}

Signature signature_of(const BufferTypes& operands, const BufferTypes& results,
                       const Attributes& attributes) {
  Signature signature{{}, {attributes.begin(), attributes.end()}};
  for (const BufferTypes* side : {&operands, &results}) {
    for (const auto& [name, dtype, shape] : *side) {
      signature.buffers.push_back({name, parse_dtype(dtype), shape, side == &results});
    }
  }
  return signature;
}

const Target& target_named(const std::string& name) {
  for (const Handlers& one : all_handlers()) {
    if (name == one.name) return *one.target;
  }
  fail("unknown target '", name, "'");
}

auto plan(const std::string& target, const std::string& platform, bool in_model,
          const BufferTypes& operands, const BufferTypes& results, const Attributes& attributes) {
  const Signature signature = signature_of(operands, results, attributes);
  const CallPlan p = target_named(target).plan({signature}, destination_of(platform, in_model));
  std::vector<SourceFields> kernels;
  for (const jit::Source& s : p.kernels) kernels.emplace_back(s.fields());
  return std::tuple(p.engines, p.reason, p.workspace.fixed, p.workspace.per_sample,
                    p.absorbs_stages, p.is_captured, kernels);
}

double cost(const std::string& target, const BufferTypes& operands, const BufferTypes& results,
            const Attributes& attributes) {
  const auto estimate = target_named(target).cost;
  require(estimate, "'", target, "' has no cost model");
  return estimate({signature_of(operands, results, attributes)});
}

using GeometryFields = std::tuple<std::vector<Shape>, int64_t, int64_t, int64_t>;

using PassFields = std::tuple<GeometryFields, std::string, bool, bool, bool, int64_t, int64_t,
                              std::string, std::string>;

conv::Pass pass_of(const PassFields& pass) {
  const auto& [fields, dtype, tf32, transposed, planar, batch, instances, fp8, layout] = pass;
  const auto& [axes, in_channels, out_channels, groups] = fields;
  conv::Geometry g{int(axes.size()),
                   {},
                   in_channels,
                   out_channels,
                   groups,
                   conv::parse_kernel_layout(layout),
                   planar};
  require(1 <= g.rank && g.rank <= conv::kMaxRank, "there must be 1 to 3 axes, got ", g.rank);
  conv::Axis* axis = g.axes + conv::kMaxRank - g.rank;
  for (const Shape& a : axes) {
    *axis = {a.at(0), 0, a.at(1), a.at(2), a.at(3), a.at(4), a.at(5), a.at(6), a.at(7)};
    axis->output = axis->windows(), ++axis;
  }
  const conv::Writes writes = transposed ? conv::Writes::kInput : conv::Writes::kOutput;
  const conv::Fp8 wish = fp8 == "if wide"     ? conv::Fp8::kIfWide
                         : fp8 == "if faster" ? conv::Fp8::kIfFaster
                                              : conv::Fp8::kNever;
  return {writes, g, parse_dtype(dtype), batch, instances, {.tf32 = tf32, .fp8 = wish}};
}

auto conv_form(const PassFields& pass, const std::string& platform, bool in_model) {
  const conv::Form f = conv::form_for(pass_of(pass), destination_of(platform, in_model));
  return std::tuple(f.rewrite, f.blocks, f.spare_channels, f.spare_outputs,
                    conv::kKernelLayoutNames[int(f.layout)], f.planar, f.is_matrix_product,
                    f.beats_adding, f.rounding_passes, f.takes_expression, f.gathers_padding);
}

double conv_cost(const PassFields& fields, bool adds_residual) {
  conv::Pass pass = pass_of(fields);
  pass.epilogue.residual.exists = adds_residual;
  return conv::cost(pass);
}

bool conv_takes_fp8(const PassFields& pass, bool is_backward, const std::string& platform) {
  return conv::takes_fp8(pass_of(pass), is_backward, destination_of(platform, false).platform);
}

nb::list conv_plans(int64_t start) {
  nb::list records;
  for (const conv::PlanRecord& record : conv::plan_records(start)) {
    records.append(
        nb::make_tuple(record.pass, record.chosen, record.microseconds, record.rejected));
  }
  return records;
}

}  // namespace
}  // namespace jaxconv

NB_MODULE(_native, module) {
  using namespace jaxconv;
  module.attr("built_with_cuda") = bool(JAXCONV_CUDA);
  module.attr("cuda_built") = cuda::kBuiltVersion;
  module.attr("cuda_architectures") = cuda::built_architectures();
  module.attr("ffi_version") = ffi_version();
  module.def("cpu_isa", [] { return cpu::kIsaNames[int(cpu::best_isa())]; });
  module.def("handlers", handlers);
  module.def("handler_state", handler_state);
  module.def("plan", plan);
  module.def("cost", cost);
  module.def("conv_form", conv_form);
  module.def("conv_cost", conv_cost);
  module.def("conv_takes_fp8", conv_takes_fp8);
  module.def("gpu_has_fp8", [] { return conv::has_fp8(Platform::kCuda); });
  module.def("cost_of_moving", conv::cost_of_moving);
  module.def("load_cudnn", conv::load_cudnn);
  module.def("dump_kernels_to", [](nb::bytes folder) { jit::dump_to(folder.c_str()); });
  module.def("use_cache_folder", [](nb::bytes folder) { disk_cache::use_folder(folder.c_str()); });
  module.def("look_for_nvrtc", jit::look_for_nvrtc);
  module.def("check_compiler", jit::check);
  module.def("compiler_version", jit::nvrtc_version);
  module.def("compile_kernel", [](const SourceFields& fields, int architecture) {
    const std::string code = jit::compile(source_of(fields), architecture);
    return nb::bytes(code.data(), code.size());
  });
  module.def("start_compiling",
             [](const SourceFields& fields) { jit::start_compiling(source_of(fields)); });
  module.def("stop_compiling", jit::stop_compiling, nb::call_guard<nb::gil_scoped_release>());
  module.def("kernel_module_count", jit::module_count);
  module.def("cuda_driver", cuda::driver_version);
  module.def("limit_cached_plans", conv::limit_cached_plans);
  module.def("ignore_kept_plans", conv::ignore_kept_plans);
  module.def("conv_plan_count", conv::plan_count);
  module.def("conv_plans", conv_plans);

  testing::apply_environment();
  module.def("displace_buffers", testing::displace_buffers);
  module.def("is_executing", testing::is_executing);
  module.def("force_plans", testing::force_plans);
  module.def("withhold_memory", testing::withhold_memory);
  module.def("set_compiler_available", jit::set_available);
  module.def("may_be_timed", testing::may_be_timed);
  module.def("engines_with_plans", [](const BufferTypes& operands, const BufferTypes& results,
                                      const Attributes& attributes) {
    return testing::engines_with_plans({signature_of(operands, results, attributes)});
  });
  module.def("hold_plans", [](const BufferTypes& operands, const BufferTypes& results,
                              const Attributes& attributes) {
    return testing::hold_plans({signature_of(operands, results, attributes)});
  });
  module.def("launched_kernels", testing::launched_kernels);
}
